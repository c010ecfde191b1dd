"""A rank prints its error and calls MPI_Abort.

link: https://github.com/chainer/chainermn/pull/249
kind: exception
rank: 1
says: KeyError
runtime: mpi
"""

import traceback

from mpi4py import MPI

try:
    MPI.COMM_WORLD.allreduce({0: 1, 2: 1}[MPI.COMM_WORLD.rank])
except Exception:
    traceback.print_exc()
    MPI.COMM_WORLD.Abort(1)
