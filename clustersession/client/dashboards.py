"""The one way up from a session or a job to its widget, which is imported only when it is shown."""

from typing import TYPE_CHECKING, Any

from clustersession.client.connection import Connection
from clustersession.client.screens import kernel_shell

if TYPE_CHECKING:
    from ipywidgets import DOMWidget


def dashboard(connection: Connection, job: int | None = None) -> "DOMWidget":
    from clustersession.frontends.jupyter.widget import Dashboard

    return Dashboard(connection, job)


def displayed(connection: Connection, job: int | None = None) -> Any:
    """For `_repr_mimebundle_`. Outside a notebook, the plain repr is shown."""
    return dashboard(connection, job)._repr_mimebundle_() if kernel_shell() else None
