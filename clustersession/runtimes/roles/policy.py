"""One program in named roles, as TensorFlow's and graph-learn's parameter servers want it."""

import json
from collections.abc import Sequence
from dataclasses import replace

from clustersession.model.preparation import ForRole, Scratch
from clustersession.model.specs import JobSpec
from clustersession.runtimes.roles.messages import RolesSpec, fill, placeholders_in
from clustersession.scheduler.policy import (
    Context,
    Part,
    PlacedWorker,
    Plan,
    one_in_each_slot,
    rank_variables,
)


class RolesPolicy:
    def cast(self, job: JobSpec, slots: Sequence[int]) -> list[Part]:
        """Dealt out in turn, so that each role is spread over the nodes."""
        assert job.roles is not None
        parts: list[Part] = []
        dealt = 0
        for role, count in job.roles.counts.items():
            if count is None:
                nodes = [part.node for part in one_in_each_slot(slots)]
            else:
                nodes = [turn % len(slots) for turn in range(dealt, dealt + count)]
                dealt += count
            parts += (
                Part(node, f"{role}/{index}", "server" if role in job.roles.servers else "rank")
                for index, node in enumerate(nodes)
            )
        return parts

    def plan(self, job: JobSpec, me: PlacedWorker, context: Context) -> Plan:
        assert job.roles is not None
        roles, (role, _, index) = job.roles, me.place.role.partition("/")
        order = [name for name in roles.order if roles.counts[name] != 0]
        last = [n for n, count in roles.counts.items() if count != 0 and n not in order] or order[
            -1:
        ]
        own = {
            "role": role,
            "index": index,
            "host": me.address,
            "port": str(me.status.prepared.port),
            "scratch": me.status.prepared.scratch,
        }
        preparation = ForRole(
            roles.ready.get(role),
            roles.ready_timeout if role in order and role not in last else None,
            tuple(fill(pattern, own) for pattern in roles.logs),
            _scratch(job, roles, me, context),
            role in roles.servers,
        )
        if me.status.pid:
            return Plan(job.program, {}, preparation=preparation)
        if obstacle := _obstacle(role, order, context.members):
            return Plan(job.program, {}, obstacle, preparation)
        cluster: dict[str, list[str]] = {}
        for member in context.members:
            address = f"{member.address}:{member.status.prepared.port}"
            cluster.setdefault(_role_of(member), []).append(address)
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
        return Plan(replace(job.program, args=args), env, preparation=preparation)


def _role_of(member: PlacedWorker) -> str:
    return member.place.role.partition("/")[0]


def _obstacle(role: str, order: list[str], members: Sequence[PlacedWorker]) -> str:
    if late := next((m for m in members if m.status.prepared.port is None), None):
        return f"{late.node} to prepare for {late.place.role}"
    earlier = order[: order.index(role)] if role in order else order
    unready = (m for m in members if _role_of(m) in earlier and not m.status.prepared.ready)
    return next((f"{m.place.role} to be ready" for m in unready), "")


def _scratch(job: JobSpec, roles: RolesSpec, me: PlacedWorker, context: Context) -> Scratch | None:
    texts = (*job.program.args, *job.program.env.values())
    if not any("scratch" in placeholders_in(text) for text in texts):
        return None
    session = context.run_id.rpartition("-")[0]
    return Scratch(
        f".scratch-{context.run_id}-{me.place.seat.attempt}-",
        f".scratch-{session}-",
        roles.scratch,
        makes=me.place.seat.rank == 0,
        path=context.members[0].status.prepared.scratch,
    )


POLICY = RolesPolicy()
