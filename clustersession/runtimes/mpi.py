"""Open MPI, under its own mpirun, with ranks that are still their agents' children.

mpirun asks for a daemon on each node, and that node's agent starts it. For each rank, a daemon
starts a stub, which hands its variables to the real rank and lives as long as that does.
"""

from collections.abc import Sequence
from dataclasses import replace

from clustersession.model.preparation import ForMpiDaemon, ForMpiRank, ForMpirun
from clustersession.model.specs import JobSpec
from clustersession.runtimes import Context, Member, Part, Plan, one_in_each_slot, rank_variables

MPIRUN, DAEMON = "mpirun", "mpi-daemon"


class Mpi:
    def cast(self, job: JobSpec, slots: Sequence[int]) -> list[Part]:
        daemons = [Part(node, DAEMON, "aide") for node in range(len(slots))]
        return [*one_in_each_slot(slots), *daemons, Part(0, MPIRUN, "aide")]

    def plan(self, job: JobSpec, me: Member, context: Context) -> Plan:
        if me.place.duty != "aide":
            # Open MPI's ranks spin while they wait, unless it knows that they share their CPUs.
            env = {"OMPI_MCA_mpi_yield_when_idle": "1"} if me.place.crowded else {}
            env = {name: job.program.env.get(name, value) for name, value in env.items()}
            return Plan(job.program, {**rank_variables(me.place), **env}, preparation=ForMpiRank())
        ranks = [member for member in context.members if member.place.duty != "aide"]
        needed = not all(rank.status.gone for rank in ranks)
        if me.place.role == MPIRUN:
            return _mpirun(job, ranks, context, needed)
        mpirun = context.members[-1]
        command = mpirun.status.prepared.commands.get(me.node, "")
        env = {
            f"CLUSTERSESSION_RANK_{rank.place.seat.rank}": rank.folder
            for rank in ranks
            if rank.node == me.node
        }
        program = replace(job.program, args=(command,))
        return Plan(program, env, "" if command else MPIRUN, ForMpiDaemon(needed))


def _mpirun(job: JobSpec, ranks: list[Member], context: Context, needed: bool) -> Plan:
    daemons = (member for member in context.members if member.place.role == DAEMON)
    versions = {daemon.node: daemon.status.prepared.mpi_version for daemon in daemons}
    slots = {rank.node: rank.place.local_world_size for rank in ranks}
    hosts = ",".join(f"{node}:{count}" for node, count in slots.items())
    return Plan(
        replace(job.program, args=("--host", hosts, "-n", str(len(ranks)))),
        {},
        next((f"{node} to find Open MPI" for node, found in versions.items() if not found), ""),
        ForMpirun(needed, all(rank.status.pid for rank in ranks), versions),
    )
