"""The root rank raises while it makes the input, and the others wait in a broadcast.

link: https://github.com/mphowardlab/relentless/issues/221
kind: exception
rank: 0
says: too dense
runtime: mpi
"""

from mpi4py import MPI

if MPI.COMM_WORLD.rank == 0:
    raise RuntimeError("the packing is too dense")
MPI.COMM_WORLD.bcast(None)
