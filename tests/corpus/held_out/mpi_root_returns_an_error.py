"""Rank 0 finds its parameters invalid and returns, while the others wait for its result.

link: https://github.com/scafacos/scafacos/pull/36
kind: hang
rank: 0
says: ValueError: the cutoff
runtime: mpi
"""

from mpi4py import MPI


def tune(cutoff):
    if MPI.COMM_WORLD.rank == 0:
        try:
            if cutoff < 0:
                raise ValueError("the cutoff must be positive")
        except ValueError:
            return None
    return MPI.COMM_WORLD.bcast(cutoff)


tune(-1)
