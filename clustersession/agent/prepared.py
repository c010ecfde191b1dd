"""Which kind of worker each preparation needs."""

from clustersession.agent.worker import NodeContext, Worker
from clustersession.model.orders import WorkerOrder
from clustersession.model.preparation import ForMpiDaemon, ForMpiRank, ForMpirun, ForRole
from clustersession.runtimes.mpi.node import MpiDaemon, MpiRank, Mpirun
from clustersession.runtimes.roles.node import RoleWorker

_KINDS: dict[type, type[Worker]] = {
    ForRole: RoleWorker,
    ForMpiRank: MpiRank,
    ForMpirun: Mpirun,
    ForMpiDaemon: MpiDaemon,
}


def prepared_worker(context: NodeContext, order: WorkerOrder) -> Worker:
    return _KINDS[type(order.preparation)](context, order)
