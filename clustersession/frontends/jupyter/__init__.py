"""The notebook front end."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from clustersession.client.connection import Connection
    from clustersession.frontends.jupyter.widget import Dashboard


def make_dashboard(connection: "Connection", job: int | None) -> "Dashboard":
    from clustersession.frontends.jupyter.widget import Dashboard  # It is slow to import.

    return Dashboard(connection, job)


PLUGIN = make_dashboard
