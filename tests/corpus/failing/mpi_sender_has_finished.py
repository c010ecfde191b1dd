"""Rank 0 ends without sending, and waits in MPI_Finalize while the others wait for it.

link: https://github.com/open-mpi/ompi/issues/2550
kind: hang
rank: 0
says: wait in recv .*rank 0 has finished
runtime: mpi
"""

from mpi4py import MPI

if MPI.COMM_WORLD.rank:
    MPI.COMM_WORLD.recv(source=0)
