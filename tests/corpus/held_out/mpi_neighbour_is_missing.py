"""The last rank sends to a neighbour that does not exist.

link: https://github.com/t-sakashita/rokko/issues/544
kind: exception
rank: 2
says: MPI_ERR_RANK
runtime: mpi
"""

from mpi4py import MPI

world = MPI.COMM_WORLD
world.send("halo", dest=world.rank + 1)
if world.rank:
    world.recv(source=world.rank - 1)
world.barrier()
