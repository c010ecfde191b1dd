"""python -m clustersession.cells, as the agent starts it."""

from clustersession.cells.worker import CellWorker

CellWorker().serve()
