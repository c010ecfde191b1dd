"""PyTorch DDP: every rank gets the environment that torchrun would give it."""

from collections.abc import Sequence

from clustersession.model.specs import JobSpec
from clustersession.scheduler.policy import (
    Context,
    Part,
    PlacedWorker,
    Plan,
    one_in_each_slot,
    rank_variables,
)


class DdpPolicy:
    def cast(self, job: JobSpec, slots: Sequence[int]) -> list[Part]:
        return one_in_each_slot(slots)

    def plan(self, job: JobSpec, me: PlacedWorker, context: Context) -> Plan:
        place, seat = me.place, me.place.seat
        variables = {
            **rank_variables(place),
            "GROUP_RANK": place.node_rank,
            "GROUP_WORLD_SIZE": place.nodes,
            "ROLE_NAME": "default",
            "ROLE_RANK": seat.rank,
            "ROLE_WORLD_SIZE": seat.world_size,
            "TORCHELASTIC_RUN_ID": context.run_id,
            "TORCHELASTIC_RESTART_COUNT": seat.attempt - 1,
            "TORCHELASTIC_MAX_RESTARTS": 3 if job.max_restarts is None else job.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "TORCHELASTIC_ERROR_FILE": f"{me.folder}/error.json",
        }
        return Plan(job.program, {name: str(value) for name, value in variables.items()})


POLICY = DdpPolicy()
