"""Ray: the job is one driver, beside the head of the session's cluster."""

from collections.abc import Sequence

from clustersession.model.specs import JobSpec
from clustersession.runtimes.ray.messages import SETTINGS, TOKEN_FILE
from clustersession.scheduler.policy import Context, Part, PlacedWorker, Plan


class RayPolicy:
    def cast(self, job: JobSpec, slots: Sequence[int]) -> list[Part]:
        return [Part(0, "driver")]

    def plan(self, job: JobSpec, me: PlacedWorker, context: Context) -> Plan:
        head = context.ray_head
        if head is None or head.status.ray is None:
            return Plan(job.program, {}, waits_for="Ray's head")
        env = {
            **SETTINGS,
            "RAY_ADDRESS": head.status.ray.head,
            "RAY_AUTH_TOKEN_PATH": f"{head.folder}/{TOKEN_FILE}",
            "RAY_LOG_TO_DRIVER": "0",  # each line is already stored under its own worker
        }
        return Plan(job.program, env)


POLICY = RayPolicy()
