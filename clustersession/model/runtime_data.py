"""How a runtime adds its own data to orders, statuses, commands and requests."""

from typing import ClassVar

from clustersession.model.registry import RuntimePart


class RuntimeData:
    """The base of a dataclass that one runtime defines, in its `messages` module.

    Shared code carries it without looking inside, and hands it to the runtime that `runtime` names.
    """

    runtime: ClassVar[str]
    defined_in: ClassVar[RuntimePart] = "messages"
    droppable: ClassVar[bool] = False  # whether a node that is out of room may drop such a record

    def __init_subclass__(cls) -> None:
        package = cls.__module__.rpartition(".")[0]
        cls.runtime = package.rpartition(".")[2]
