"""One rank waits on a request with a tag that nobody sends, while the others are at a barrier.

link: https://github.com/open-mpi/ompi/issues/11824
kind: hang
rank: 1
runtime: mpi
"""

from mpi4py import MPI

world = MPI.COMM_WORLD
if world.rank == 0:
    world.isend("data", dest=1, tag=1)
if world.rank == 1:
    world.irecv(source=0, tag=2).wait()
world.barrier()
