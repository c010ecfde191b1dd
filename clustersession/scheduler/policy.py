"""What the scheduler asks of a runtime about its jobs. It never looks at a runtime's name."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from clustersession.model import registry
from clustersession.model.orders import Placement, ProcessKind
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.specs import JobSpec, Program
from clustersession.model.status import WorkerStatus
from clustersession.model.words import counted
from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord
from clustersession.scheduler.turn import Turn


@dataclass(frozen=True)
class ProcessSpec:
    node: int  # an index into the attempt's nodes
    role: str = ""
    kind: ProcessKind = "rank"


@dataclass(frozen=True)
class PlacedWorker:
    place: Placement
    node: str
    address: str
    folder: str  # on the node, and new for each worker
    status: WorkerStatus
    config: RuntimeData | None

    @classmethod
    def of(cls, state: State, worker: WorkerRecord) -> "PlacedWorker":
        node = state.nodes.get(worker.node)  # a worker's record can outlast its node
        address, folder = (node.address, node.facts.folder) if node and node.facts else ("", "")
        folder = f"{folder}/w{worker.id}"
        return cls(worker.place, worker.node, address, folder, worker.status, worker.config)


@dataclass(frozen=True)
class PlanContext:
    run_id: str  # the same for every attempt of a job, and for no other job
    workers: Sequence[PlacedWorker]
    state: State


@dataclass(frozen=True)
class Plan:
    program: Program
    env: dict[str, str]
    waits_for: str = ""  # the process is held back while this names something, which users see
    config: RuntimeData | None = None  # with one, the runtime's node side runs the worker


class Policy(ABC):
    """A runtime's `policy` module has an instance of this, named `POLICY`. It does no I/O."""

    # False where ranks run inside processes that outlive the job. Those cannot be started again,
    # and must be left at a step boundary.
    owns_processes = True
    # False where a job's processes are on every node, whatever size it asks for.
    shares_session = True
    # False where the job's own processes are not those that train.
    can_profile = True
    # True where a plan follows from the job and the worker's place alone, so that it can be kept.
    plans_alone = False
    # True where a loop keeps the session's checkpoint without the scheduler hearing of it.
    has_fixed_size_loops = False

    @abstractmethod
    def plan(self, job: JobSpec, me: PlacedWorker, context: PlanContext) -> Plan:
        """One process's program and variables. It is asked again whenever a status changes."""

    @abstractmethod
    def advance(self, turn: Turn, job: JobRecord) -> None:
        """Start, restart or end the job. From its elastic loop on, `regrouping` does that."""

    def processes(self, job: JobSpec, slots: Sequence[int]) -> list[ProcessSpec]:
        """An attempt's processes in rank order, and helpers last. Each node has so many slots."""
        return one_in_each_slot(slots)

    def wanted_ranks(self, job: JobSpec, slots: Sequence[int]) -> int | None:
        """How many ranks the status line should expect, or None if that is unknown."""
        return sum(slots)

    def describe_ranks(self, count: int) -> str:
        return counted(count, "rank")

    def can_join(self, state: State, node: Node, place: Placement) -> bool:
        """Whether a new rank of an elastic job can start there now."""
        return True

    def config_for(self, state: State, node: Node, place: Placement) -> RuntimeData | None:
        """What to remember for a new worker. `plan` finds it in `me.config`."""
        return None

    def submitted(self, turn: Turn, job: JobRecord) -> None:  # noqa: B027
        """The job has just been added to the queue."""

    def obey(self, turn: Turn, command: RuntimeData) -> None:
        """A command of this runtime's own. Raise BadInput before changing anything."""
        raise NotImplementedError(command)

    def observe(self, turn: Turn, event: RuntimeData) -> None:
        """An event from this runtime's controller side."""
        raise NotImplementedError(event)


@functools.cache
def policy_of(runtime: str) -> Policy:
    return cast(Policy, registry.find_runtime(runtime).load("policy").POLICY)


def one_in_each_slot(slots: Sequence[int]) -> list[ProcessSpec]:
    return [ProcessSpec(node) for node, ranks in enumerate(slots) for _ in range(ranks)]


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
