"""One program in named roles, as TensorFlow's and graph-learn's parameter servers want it."""

import json
from collections.abc import Sequence
from dataclasses import replace

from clustersession.model.snapshot import Diagnosis
from clustersession.model.specs import JobSpec
from clustersession.runtimes.roles.messages import (
    RoleConfig,
    RolesSpec,
    RoleStatus,
    Scratch,
    fill,
    placeholders_in,
)
from clustersession.scheduler import attempts
from clustersession.scheduler.policy import (
    PlacedWorker,
    Plan,
    PlanContext,
    ProcessSpec,
    one_in_each_slot,
    rank_variables,
)
from clustersession.scheduler.restarting import RestartingPolicy
from clustersession.scheduler.state import WorkerRecord

_SERVING_SECONDS = 30.0  # for a server that we cannot see to be ready, as on a port of its own


class RolesPolicy(RestartingPolicy):
    def processes(self, job: JobSpec, slots: Sequence[int]) -> list[ProcessSpec]:
        """Dealt out in turn, so that each role is spread over the nodes."""
        assert isinstance(job.options, RolesSpec)
        parts: list[ProcessSpec] = []
        dealt = 0
        for role, count in job.options.counts.items():
            if count is None:
                nodes = [part.node for part in one_in_each_slot(slots)]
            else:
                nodes = [turn % len(slots) for turn in range(dealt, dealt + count)]
                dealt += count
            parts += (
                ProcessSpec(
                    node, f"{role}/{index}", "server" if role in job.options.servers else "rank"
                )
                for index, node in enumerate(nodes)
            )
        return parts

    def plan(self, job: JobSpec, me: PlacedWorker, context: PlanContext) -> Plan:
        assert isinstance(job.options, RolesSpec)
        roles, (role, _, index) = job.options, me.place.role.partition("/")
        order = [name for name in roles.order if roles.counts[name] != 0]
        unordered = [n for n, count in roles.counts.items() if count != 0 and n not in order]
        last = unordered or order[-1:]
        own = {
            "role": role,
            "index": index,
            "host": me.address,
            "port": str(me.status.details_as(RoleStatus).port),
            "scratch": me.status.details_as(RoleStatus).scratch,
        }
        config = RoleConfig(
            roles.ready.get(role),
            roles.ready_timeout if role in order and role not in last else None,
            tuple(fill(pattern, own) for pattern in roles.logs),
            _scratch(job, roles, me, context),
            role in roles.servers,
        )
        if me.status.pid:
            return Plan(job.program, {}, config=config)
        if obstacle := _obstacle(role, order, context.workers):
            return Plan(job.program, {}, obstacle, config)
        cluster: dict[str, list[str]] = {}
        for worker in context.workers:
            address = f"{worker.address}:{worker.status.details_as(RoleStatus).port}"
            cluster.setdefault(_role_of(worker), []).append(address)
        values = {**own, **{f"{r}_hosts": ",".join(cluster.get(r, ())) for r in roles.counts}}
        env = {
            **rank_variables(me.place),
            "CLUSTERSESSION_ROLE": role,
            "CLUSTERSESSION_INDEX": index,
            "TF_CONFIG": json.dumps(
                {"cluster": cluster, "task": {"type": role, "index": int(index)}}
            ),
            **{name: fill(value, values) for name, value in job.program.env.items()},
        }
        env.pop("PYTHONPATH", None)  # the agent adds to that one
        args = tuple(fill(word, values) for word in job.program.args)
        return Plan(replace(job.program, args=args), env, config=config)

    def wanted_ranks(self, job: JobSpec, slots: Sequence[int]) -> int:
        assert isinstance(job.options, RolesSpec)
        return sum(sum(slots) if count is None else count for count in job.options.counts.values())

    def suspects(self, workers: list[WorkerRecord]) -> list[WorkerRecord]:
        """Word of a killed server can come after the errors that it causes in its clients."""
        killed = [worker for worker in workers if attempts.outcome_of(worker).signal]
        if any(worker.place.kind == "server" for worker in killed):
            return [w for w in workers if w.place.kind == "server" or w in killed]
        return workers

    def find_fault(self, workers: list[WorkerRecord]) -> Diagnosis | None:
        server = next((w for w in workers if w.status.details_as(RoleStatus).exited_early), None)
        if server is None:
            return None
        return Diagnosis(
            "exit",
            server.place.seat.rank,
            server.node,
            f"{server.place.role} on {server.node} exited with status 0, and the job went on.",
            advice="If the others do not need it to the end, leave its role out of `servers`.",
        )

    def is_transient(self, workers: list[WorkerRecord], cause: Diagnosis, lasted: float) -> bool:
        """A server that fails before it has ever served would only fail again."""
        return any(
            worker.status.details_as(RoleStatus).ready or lasted > _SERVING_SECONDS
            for worker in workers
            if worker.place.kind == "server" and worker.place.seat.rank == cause.rank
        )


def _role_of(worker: PlacedWorker) -> str:
    return worker.place.role.partition("/")[0]


def _obstacle(role: str, order: list[str], workers: Sequence[PlacedWorker]) -> str:
    if late := next((m for m in workers if m.status.details_as(RoleStatus).port is None), None):
        return f"{late.node} to prepare for {late.place.role}"
    earlier = order[: order.index(role)] if role in order else order
    unready = (
        m for m in workers if _role_of(m) in earlier and not m.status.details_as(RoleStatus).ready
    )
    return next((f"{m.place.role} to be ready" for m in unready), "")


def _scratch(
    job: JobSpec, roles: RolesSpec, me: PlacedWorker, context: PlanContext
) -> Scratch | None:
    texts = (*job.program.args, *job.program.env.values())
    if not any("scratch" in placeholders_in(text) for text in texts):
        return None
    session = context.run_id.rpartition("-")[0]
    return Scratch(
        f".scratch-{context.run_id}-{me.place.seat.attempt}-",
        f".scratch-{session}-",
        roles.scratch,
        makes=me.place.seat.rank == 0,
        path=context.workers[0].status.details_as(RoleStatus).scratch,
    )


POLICY = RolesPolicy()
