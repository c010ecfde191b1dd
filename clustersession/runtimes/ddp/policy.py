"""PyTorch DDP: every rank gets the environment that torchrun would give it."""

from clustersession.model.specs import JobSpec
from clustersession.scheduler.policy import PlacedWorker, Plan, PlanContext, rank_variables
from clustersession.scheduler.restarting import RestartingPolicy


class DdpPolicy(RestartingPolicy):
    plans_alone = True

    def plan(self, job: JobSpec, me: PlacedWorker, context: PlanContext) -> Plan:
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
