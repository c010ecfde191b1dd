"""A Ray job is one driver beside the head. It goes on through any loss but the head's."""

from collections.abc import Sequence

from clustersession.model.errors import BadInput
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.snapshot import Diagnosis
from clustersession.model.specs import JobSpec
from clustersession.runtimes.ray.messages import SETTINGS, TOKEN_FILE, StartRay, StopRay
from clustersession.runtimes.ray.service import RayCluster
from clustersession.scheduler import attempts, restarting
from clustersession.scheduler.policy import PlacedWorker, Plan, PlanContext, ProcessSpec
from clustersession.scheduler.state import JobRecord
from clustersession.scheduler.turn import Turn


class RayPolicy(restarting.RestartingPolicy):
    shares_session = can_profile = False

    def processes(self, job: JobSpec, slots: Sequence[int]) -> list[ProcessSpec]:
        return [ProcessSpec(0, "driver")]

    def wanted_ranks(self, job: JobSpec, slots: Sequence[int]) -> None:
        return None

    def describe_ranks(self, count: int) -> str:
        return "its driver"

    def plan(self, job: JobSpec, me: PlacedWorker, context: PlanContext) -> Plan:
        ray = RayCluster.of(context.state)
        if ray.head is None or ray.head_status is None:
            return Plan(job.program, {}, waits_for="Ray's head")
        head = PlacedWorker.of(context.state, ray.head)
        env = {
            **SETTINGS,
            "RAY_ADDRESS": ray.head_status.head,
            "RAY_AUTH_TOKEN_PATH": f"{head.folder}/{TOKEN_FILE}",
            "RAY_LOG_TO_DRIVER": "0",  # each line is already stored under its own worker
        }
        return Plan(job.program, env)

    def submitted(self, turn: Turn, job: JobRecord) -> None:
        if turn.state.first_job is job:
            RayCluster.start(turn).want()

    def advance(self, turn: Turn, job: JobRecord) -> None:
        state, ray = turn.state, RayCluster.start(turn)
        if ray.problem:
            summary, _, evidence = ray.problem.partition("\n")
            kind = "version_mismatch" if "the very same" in summary else "cannot_start"
            attempts.fail(turn, job, Diagnosis(kind, None, None, summary, evidence))
        elif workers := job.active_workers():
            driver = workers[0]
            if driver.status.exit != 0 and (ray.head is None or ray.head.id > driver.id):
                attempts.disturb(turn, job, "Ray lost its head")
                attempts.stop(workers, within=0)
            else:
                restarting.review(self, turn, job, workers)
        if job.outcome is None and not ray.wanted:
            ray.want()
            turn.wake_at = turn.now
        if job.outcome is None and restarting.is_clear(job):
            need = job.spec.size[0] if job.spec.size else state.wanted
            job.waiting = ray.obstacle(state, need) or ""
            if ray.head and not job.waiting:
                restarting.begin(turn, job, [state.nodes[ray.head.node]], port=0)

    def obey(self, turn: Turn, command: RuntimeData) -> None:
        match command:
            case StartRay(folder):
                ray = RayCluster.start(turn)
                ray.want()
                ray.clients, ray.folder = True, folder
            case StopRay():
                ray = RayCluster.of(turn.state)
                if job := ray.running_job(turn.state):
                    raise BadInput(f"Job {job.id} ({job.spec.name}) runs on Ray; cancel it first.")
                if ray.wanted:
                    turn.note("ray_stopped", "Ray was stopped, on request.")
                ray.wanted = ray.clients = ray.started = False


POLICY = RayPolicy()
