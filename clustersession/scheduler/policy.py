"""A runtime says which processes an attempt has, and what each is started with."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast

from clustersession.model import registry
from clustersession.model.orders import Placement, ProcessKind
from clustersession.model.preparation import Preparation
from clustersession.model.specs import JobSpec, Program
from clustersession.model.status import WorkerStatus


@dataclass(frozen=True)
class Part:
    node: int  # its place among the attempt's nodes
    role: str = ""
    duty: ProcessKind = "rank"


@dataclass(frozen=True)
class PlacedWorker:
    place: Placement
    node: str
    address: str
    folder: str  # on the node, and new for each worker
    status: WorkerStatus


@dataclass(frozen=True)
class Context:
    run_id: str  # the same for every attempt of a job, and for no other job
    members: Sequence[PlacedWorker]
    ray_head: PlacedWorker | None = None


@dataclass(frozen=True)
class Plan:
    program: Program
    env: dict[str, str]
    waits_for: str = ""  # it is not started while there is such a thing
    preparation: Preparation | None = None


class Runtime(Protocol):
    def cast(self, job: JobSpec, slots: Sequence[int]) -> list[Part]:
        """In rank order, given how many ranks each node has room for."""

    def plan(self, job: JobSpec, me: PlacedWorker, context: Context) -> Plan:
        """Asked again whenever a member's status changes."""


@functools.cache
def find_runtime(name: str) -> Runtime:
    return cast(Runtime, registry.find_runtime(name).load("policy").POLICY)


def one_in_each_slot(slots: Sequence[int]) -> list[Part]:
    return [Part(node) for node, ranks in enumerate(slots) for _ in range(ranks)]


def rank_variables(place: Placement) -> dict[str, str]:
    """What `report` and `init_process_group` read."""
    variables = {
        "RANK": place.seat.rank,
        "WORLD_SIZE": place.seat.world_size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_world_size,
        "MASTER_ADDR": place.seat.address,
        "MASTER_PORT": place.seat.port,
    }
    return {name: str(value) for name, value in variables.items()}
