"""The dashboard as a widget. Its page talks to the server extension if it can, and else to us."""

import logging
import threading
import time
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from clustersession.client.connection import Connection
from clustersession.client.latest import latest_snapshot
from clustersession.client.screens import kernel_shell
from clustersession.diagnosis.health import job_in_focus
from clustersession.frontends.jupyter.views.overview import summary
from clustersession.frontends.jupyter.views.page import PageConnection
from clustersession.model.errors import ClusterError, ProtocolError

MIME_TYPE = "application/vnd.clustersession.dashboard+json"  # JupyterLab shows it with no kernel
_STATIC = Path(__file__).with_name("static")
_LEASE_SECONDS = 120.0  # A page that closes does not say so, so each must renew its lease.
_log = logging.getLogger(__name__)


class Dashboard(anywidget.AnyWidget):
    subject = traitlets.Dict().tag(sync=True)

    def __init__(self, connection: Connection, job: int | None = None) -> None:
        if not (_STATIC / "widget.js").exists():
            raise ClusterError(
                "This copy of clustersession has no built pages; install it with pip."
            )
        self._esm, self._css = ((_STATIC / f"widget.{kind}").read_text() for kind in ("js", "css"))
        session = {"name": connection.name, "id": connection.folder.record().id}
        super().__init__(subject={"session": session, "job": job})
        self._connection, self._job = connection, job
        # Each page's connection, and when it was last heard from.
        self._pages: dict[str, tuple[PageConnection, float]] = {}
        self.on_msg(self._on_page_message)

    def __repr__(self) -> str:
        return f"<Dashboard of session {self._connection.name!r}>"

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        snapshot = latest_snapshot(self._connection)
        job = snapshot.jobs[self._job - 1] if self._job else job_in_focus(snapshot)
        text, html = summary(snapshot, job)
        ours = {
            MIME_TYPE: {**self.subject, "made": time.time()},
            "text/plain": text,
            "text/html": html,
        }
        return {**data, **ours}, metadata

    def close(self) -> None:
        for page in list(getattr(self, "_pages", ())):
            self._drop(page)
        super().close()

    def _on_page_message(self, _: object, content: dict[str, Any], __: object) -> None:
        page = str(content.get("page"))
        if "message" not in content:
            self._drop(page)
            return
        known = self._pages.get(page)
        peer = (
            known[0]
            if known
            else PageConnection(lambda text: self._send_to_page(page, text), Path.cwd())
        )
        self._pages[page] = (peer, time.monotonic())
        try:
            peer.receive(content["message"])
        except ProtocolError as error:
            _log.warning("Reload the page: its dashboard is from another version (%s).", error)

    def _send_to_page(self, page: str, text: str) -> None:
        peer, last_heard = self._pages.get(page, (None, 0.0))
        if (
            peer and _cell_is_running.is_set()
        ):  # The page's renewals are queued behind a running cell.
            self._pages[page] = (peer, last_heard := time.monotonic())
        if time.monotonic() - last_heard > _LEASE_SECONDS:
            self._drop(page)
        else:
            self.send({"page": page, "text": text})

    def _drop(self, page: str) -> None:
        if known := self._pages.pop(page, None):
            known[0].close()


_cell_is_running = threading.Event()
if _shell := kernel_shell():
    _cell_is_running.set()
    _shell.events.register("pre_run_cell", lambda _: _cell_is_running.set())
    _shell.events.register("post_run_cell", lambda _: _cell_is_running.clear())
