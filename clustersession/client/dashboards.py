"""The widget of a session or a job. The front end that draws it is found through the registry."""

from typing import TYPE_CHECKING, Any

from clustersession.client.connection import Connection
from clustersession.client.screens import kernel_shell
from clustersession.model import registry

if TYPE_CHECKING:
    from ipywidgets import DOMWidget


def dashboard(connection: Connection, job: int | None = None) -> "DOMWidget":
    widget: DOMWidget = registry.find("frontends", "jupyter")(connection, job)
    return widget


def displayed(connection: Connection, job: int | None = None) -> Any:
    """What `_repr_mimebundle_` returns. Outside a notebook it is None, for the plain repr."""
    return dashboard(connection, job)._repr_mimebundle_() if kernel_shell() else None
