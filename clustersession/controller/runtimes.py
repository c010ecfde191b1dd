"""The part of a runtime that lives in the controller, and may do I/O there."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, Protocol

from clustersession.host.tasks import TaskOwner
from clustersession.model import registry
from clustersession.model.errors import BadInput
from clustersession.model.runtime_data import RuntimeData
from clustersession.model.snapshot import Snapshot, TimelineEvent
from clustersession.scheduler.events import Event

if TYPE_CHECKING:
    from clustersession.controller.controller import Controller

# When a decision follows an event: at once, with whatever else has come, or within a second.
Urgency = Literal["now", "soon", "later"]


class Post(Protocol):
    def __call__(self, event: Event, urgency: Urgency = "soon") -> None: ...


class RuntimeController:
    """A runtime's `controller` module names a subclass `CONTROLLER`. One is made when the runtime
    is first used. It may read the state, and changes it only by posting events.
    """

    def __init__(self, controller: "Controller") -> None:
        self.controller = controller

    async def serve(self) -> None:
        """Background work, which is cancelled at the session's end."""

    async def answer(self, request: RuntimeData) -> RuntimeData:
        """A client's request."""
        raise BadInput(f"The {request.runtime} runtime takes no requests.")

    def hear(self, record: RuntimeData) -> None:
        """A record from the runtime's node side."""

    def accepted(self, command: RuntimeData) -> None:
        """The runtime's policy has obeyed this command."""

    def decided(self, events: Sequence[TimelineEvent]) -> None:
        """The scheduler has made a decision, and the orders have gone out."""

    def tick(self) -> None:
        """Called once a second."""

    def amend(self, snapshot: Snapshot) -> Snapshot:
        """Add to what clients see of a live session."""
        return snapshot

    def close(self) -> None:
        """The session has stopped."""


class RuntimeControllers:
    def __init__(self, controller: "Controller", on_crash: Callable[[BaseException], None]) -> None:
        self._controller, self._tasks = controller, TaskOwner(on_crash)
        self._made: dict[str, RuntimeController] = {}

    def __getitem__(self, name: str) -> RuntimeController:
        if name not in self._made:
            runtime, kind = registry.find_runtime(name), RuntimeController
            if runtime.has("controller"):
                kind = runtime.load("controller").CONTROLLER
            self._made[name] = kind(self._controller)
            self._tasks.start(self._made[name].serve())
        return self._made[name]

    def __iter__(self) -> Iterator[RuntimeController]:
        """Those that have been used, or whose service an earlier controller started."""
        return iter([self[name] for name in {**self._made, **self._controller.state.services}])

    def close(self) -> None:
        for runtime in self:
            runtime.close()
        self._tasks.cancel()
