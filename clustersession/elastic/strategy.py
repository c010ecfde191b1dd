"""What differs between a state that every rank holds whole and one that is sharded."""

import weakref
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from clustersession.elastic.checkpoints import Checkpoints
from clustersession.elastic.group import Group
from clustersession.elastic.joining import RankSummary
from clustersession.elastic.local_model import LocalModel
from clustersession.elastic.setup import Setup
from clustersession.elastic.state import TrainingState
from clustersession.elastic.weights_file import WeightsFile
from clustersession.model.orders import Directive

if TYPE_CHECKING:
    from clustersession.elastic.sharding.strategy import ShardedStrategy

# Those of loops that have run in cells, by a name that is the same on all ranks.
retired_shards: "weakref.WeakValueDictionary[str, ShardedStrategy]" = weakref.WeakValueDictionary()


class Strategy(ABC):
    """The recovery manager says when. All ranks together call a method that takes a group."""

    def __init__(self, state: TrainingState, model: LocalModel) -> None:
        self.state, self.model = state, model
        self.checkpoints: Checkpoints | None = None
        self.setup = Setup()

    @abstractmethod
    def begin_pass(self) -> None:
        """Undo what the script has done on its way past a pass that was over already."""

    @abstractmethod
    def synchronize(self, group: Group, summaries: list[RankSummary], call: int) -> bool:
        """Give every rank its part of the newest state. False if these ranks cannot train."""

    @abstractmethod
    def check_weights(self, group: Group) -> None:
        """Raise if weights that should be equal on several ranks are not."""

    @abstractmethod
    def after_step(self, group: Group) -> None:
        """Begin a checkpoint, or another copy of the state, if one is due."""

    @abstractmethod
    def save_now(self, group: Group) -> None:
        """Begin a checkpoint, unless there is one of this state."""

    @abstractmethod
    def secure(self, group: Group) -> None:
        """Make sure that the loss of a node would not take the state back from here."""

    @abstractmethod
    def share_edit(self, group: Group) -> None:
        """What an edit has left on rank 0 becomes every rank's."""

    @abstractmethod
    def hand_over(self, group: Group, directive: Directive) -> None:
        """The attempt is about to end as planned, and some of its ranks may leave."""

    @abstractmethod
    def finish(self, group: Group) -> str:
        """Write a pass's last checkpoint. Returns why that failed, if it did."""

    @abstractmethod
    def leave_attempt(self, cleanly: bool) -> None:
        """Let go of the attempt's process groups."""

    @abstractmethod
    def while_waiting(self) -> None:
        """No new attempt has come for some seconds."""

    @abstractmethod
    def save_before_leaving(self, is_asked: bool) -> str:
        """Returns why this rank has to stay for now, if it has."""

    @abstractmethod
    def save_weights(self, file: WeightsFile) -> None:
        """Every rank calls it, inside the loop or after it."""

    @abstractmethod
    def retire(self) -> None:
        """The job is over, and the process lives on."""
