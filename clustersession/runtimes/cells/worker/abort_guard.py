"""Keeps a cell's optimizer from stepping on the results of an aborted NCCL collective.

An abort lets the GPU run whatever was queued behind the collective, and gives its peers partial
sums. The elastic loop has its ranks vote, but a cell may step on some ranks only. So a rank writes
to the store before it aborts, and an optimizer step first waits for the GPU and reads the store.
"""

import threading

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from clustersession.elastic import nccl, torch_private
from clustersession.elastic.group import AttemptAborted, Group
from clustersession.model.debug import log_and_ignore

_ANNOUNCE_SECONDS = 0.5  # if the store's rank is frozen, nobody can read the store either


class AbortGuard:
    def __init__(self, group: Group) -> None:
        assert group.communicators is not None
        self._group, self._communicators = group, group.communicators
        # The group's own connection may be in use by the cell, and an abort cuts it.
        self._store = torch_private.another_connection(group.store)
        self._key = group.flag("aborted")
        self._confirmed = self._communicators.count_collectives()
        self._announcing = threading.Lock()
        self._is_announced = False
        self._hook = register_optimizer_step_pre_hook(lambda *_: self.confirm())

    def confirm(self) -> None:
        """Raise unless this rank's collectives so far were whole. Free if there were none."""
        count = self._communicators.count_collectives()
        if count == self._confirmed or nccl.is_capturing(self._group.device):
            return
        self._group.finish_collectives()
        if self._group.store.check([self._key]):
            raise AttemptAborted("Another rank aborted a collective, so its result is not whole.")
        self._confirmed = count

    def announce_abort(self) -> None:
        with self._announcing:
            if not self._is_announced:
                self._is_announced = True
                writer = threading.Thread(target=self._write, daemon=True)
                writer.start()
                writer.join(_ANNOUNCE_SECONDS)

    def close(self) -> None:
        self._hook.remove()

    def _write(self) -> None:
        with log_and_ignore(dist.DistError):
            self._store.add(self._key, 1)  # unlike `set`, it waits for the store's answer
