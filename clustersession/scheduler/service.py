"""What the scheduler asks of a runtime whose workers outlive jobs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar, cast

from clustersession.model.orders import WorkerOrder
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.snapshot import RankView

if TYPE_CHECKING:
    from clustersession.scheduler.orders import OrderContext
    from clustersession.scheduler.state import JobRecord, Node, State, WorkerRecord
    from clustersession.scheduler.turn import Turn

S = TypeVar("S", bound="Service")


class Service(RuntimeData, ABC):
    """A dataclass in the runtime's `service` module. Its fields are part of the stored state, and
    its methods do no I/O.
    """

    defined_in = "service"
    attempt = 0  # of its ranks, if they form a group outside any job

    @classmethod
    def of(cls: type[S], state: "State") -> S:
        """The service, for reading. One that has not been started looks like an empty one."""
        return cast(S, state.services.get(cls.runtime) or cls())

    @classmethod
    def start(cls: type[S], turn: "Turn") -> S:
        """Add it to the state, unless it is there."""
        return cast(S, turn.state.services.setdefault(cls.runtime, cls()))

    @property
    @abstractmethod
    def all_workers(self) -> Mapping[int, "WorkerRecord"]:
        """By id. The scheduler keeps their statuses up to date."""

    @property
    @abstractmethod
    def is_busy(self) -> bool:
        """Whether it has work, which keeps the session from being idle."""

    @property
    def leader(self) -> str | None:
        """The node whose loss costs most. It is the last to go when the session shrinks."""
        return None

    @abstractmethod
    def reconcile(self, turn: "Turn") -> None:
        """Work toward what is wanted. It is called in every decision, before the jobs advance."""

    @abstractmethod
    def lose_node(self, turn: "Turn", node: "Node", cause: str) -> None:
        """Every process of that node has ended, or is about to."""

    @abstractmethod
    def orders(self, state: "State", context: "OrderContext") -> Iterable[tuple[str, WorkerOrder]]:
        """Each worker's node and order."""

    @abstractmethod
    def needs(self, state: "State", node: "Node") -> bool:
        """Whether a planned restart or release of the node should wait a while for its work."""

    def works_for(self, job: "JobRecord") -> bool:
        """Whether its workers run that job's code, so that their nodes need the job's files."""
        return False

    def has_finished_with(self, state: "State", job: "JobRecord") -> bool:
        """A job ends only when every service has passed on the output that it has for the job."""
        return True

    def ranks(self, state: "State") -> Iterable[RankView]:
        return ()

    def endpoint(self, state: "State", port: str) -> tuple[str, str, int] | None:
        """The node, address and number of one of its ports, for a client's tunnel."""
        return None
