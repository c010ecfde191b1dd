"""PyTorch DDP: every rank gets the environment that torchrun would give it."""

from clustersession.model.orders import Placement
from clustersession.model.specs import JobSpec
from clustersession.runtimes import Context


class Ddp:
    def environment(self, job: JobSpec, place: Placement, context: Context) -> dict[str, str]:
        seat = place.seat
        variables = {
            "RANK": seat.rank,
            "WORLD_SIZE": seat.world_size,
            "LOCAL_RANK": place.local_rank,
            "LOCAL_WORLD_SIZE": place.local_world_size,
            "GROUP_RANK": place.node_rank,
            "GROUP_WORLD_SIZE": place.nodes,
            "ROLE_NAME": "default",
            "ROLE_RANK": seat.rank,
            "ROLE_WORLD_SIZE": seat.world_size,
            "MASTER_ADDR": seat.address,
            "MASTER_PORT": seat.port,
            "TORCHELASTIC_RUN_ID": context.run_id,
            "TORCHELASTIC_RESTART_COUNT": seat.attempt - 1,
            "TORCHELASTIC_MAX_RESTARTS": 3 if job.max_restarts is None else job.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": False,
            "TORCHELASTIC_ERROR_FILE": f"{context.scratch}/error.json",
        }
        return {name: str(value) for name, value in variables.items()}
