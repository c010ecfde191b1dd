"""Waits for a session's nodes to come or to go."""

import logging

from clustersession.client.connection import Connection
from clustersession.client.waiting import Wait, unready_nodes
from clustersession.model.errors import ClusterError, Overtaken
from clustersession.model.snapshot import Snapshot
from clustersession.model.words import counted


async def wait_until_ready(connection: Connection, wait: Wait, wanted: int | None) -> None:
    def obstacle(snapshot: Snapshot) -> str | None:
        if snapshot.problem:
            raise ClusterError(snapshot.problem)
        if snapshot.state in ("stopping", "stopped"):
            raise Overtaken(f"Session {snapshot.name!r} was stopped before its nodes were ready.")
        if wanted not in (None, snapshot.wanted):
            now = counted(snapshot.wanted, "node")
            raise Overtaken(f"Another command has asked for {now}, in place of {wanted}.")
        return service_obstacle(snapshot) if snapshot.state == "ready" else unready_nodes(snapshot)

    await wait.until(connection, obstacle)


async def wait_until_stopped(connection: Connection, wait: Wait) -> None:
    last = await wait.until(
        connection, lambda s: None if s.state == "stopped" else unready_nodes(s)
    )
    for message in last.left_behind:
        logging.getLogger("clustersession").warning(message)
    await wait.ask(connection.controller_gone())


def service_obstacle(snapshot: Snapshot) -> str | None:
    """Why a node that is ready is not yet of use to a service."""
    reasons = (service.reason for service in snapshot.services if service.state != "failed")
    return next(filter(None, reasons), None) if snapshot.wanted else None
