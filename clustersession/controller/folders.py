"""Where the user's folders are on each node: the very same ones, or copies."""

import contextlib
import os

from clustersession.files.places import FarHand, Place, is_shared
from clustersession.scheduler.state import Node
from clustersession.transport.dialer import Dialer


class Folders:
    def __init__(self, dialer: Dialer, remote: bool) -> None:
        self._dialer, self._remote = dialer, remote
        self._shared: dict[tuple[str, str], bool] = {}

    def hand(self, node: Node) -> contextlib.AbstractAsyncContextManager[FarHand]:
        assert node.allocation is not None
        return self._dialer.hand(node.name, node.allocation)

    def known_shared(self, node: Node, folder: str) -> bool:
        """A folder that only the nodes have is theirs to share."""
        return not self._remote or self._shared.get((node.name, folder), not os.path.isdir(folder))

    async def place(self, node: Node, hand: FarHand, folder: str) -> Place:
        if not self.known_shared(node, folder) and (node.name, folder) not in self._shared:
            self._shared[node.name, folder] = await is_shared(folder, hand)
        return Place(hand, folder if self.known_shared(node, folder) else hand.scratch + folder)
