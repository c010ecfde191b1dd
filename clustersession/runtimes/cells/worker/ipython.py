"""IPython for the cells that use it: its `display`, `!commands` and magics such as `%time`."""

import functools
import sys
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from clustersession.model.display import Shown
from clustersession.rank.displays import publish


class _Publisher(DisplayPublisher):
    def publish(
        self,
        data: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        *_: object,
        transient: dict[str, Any] | None = None,
        update: bool = False,
        **__: object,
    ) -> None:
        display_id = (transient or {}).get("display_id")
        publish(Shown("update" if update else "display", data, metadata or {}, display_id))

    def clear_output(self, wait: bool = False) -> None:
        publish(Shown("clear"))


class _Shell(InteractiveShell):
    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def enable_matplotlib(self, gui: str | None = None) -> tuple[None, str]:
        return None, "inline"  # plots display already

    def showtraceback(self, *_: object, **__: object) -> None:
        """A magic that prints an error and goes on would hide it from the other ranks."""
        if error := sys.exc_info()[1]:
            raise error


@functools.cache
def shell() -> InteractiveShell:
    main, hook = sys.modules["__main__"], sys.excepthook
    config = Config(HistoryManager={"enabled": False}, InteractiveShell={"cache_size": 0})
    made = _Shell.instance(
        config=config, user_module=main, user_ns=vars(main), display_pub_class=_Publisher
    )
    sys.excepthook = hook
    return made
