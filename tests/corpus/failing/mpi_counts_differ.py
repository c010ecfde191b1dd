"""One rank's buffer is too small for a broadcast.

link: https://github.com/open-mpi/ompi/issues/126
kind: collective_mismatch
rank: 2
runtime: mpi
"""

import numpy as np
from mpi4py import MPI

MPI.COMM_WORLD.Bcast(np.zeros(100 if MPI.COMM_WORLD.rank == 2 else 120))
MPI.COMM_WORLD.Barrier()
