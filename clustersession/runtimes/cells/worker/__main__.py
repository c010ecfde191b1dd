"""python -m clustersession.runtimes.cells.worker, as the agent starts it."""

from clustersession.runtimes.cells.worker.process import CellProcess

CellProcess().serve()
