"""Which kind of worker each preparation needs."""

from clustersession.agent.mpi import MpiDaemon, MpiRank, Mpirun
from clustersession.agent.roles import RoleWorker
from clustersession.agent.worker import Worker, Workshop
from clustersession.model.orders import WorkerOrder
from clustersession.model.preparation import ForMpiDaemon, ForMpiRank, ForMpirun, ForRole

_KINDS: dict[type, type[Worker]] = {
    ForRole: RoleWorker,
    ForMpiRank: MpiRank,
    ForMpirun: Mpirun,
    ForMpiDaemon: MpiDaemon,
}


def prepared_worker(shop: Workshop, order: WorkerOrder) -> Worker:
    return _KINDS[type(order.preparation)](shop, order)
