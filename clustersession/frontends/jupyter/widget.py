"""The dashboard as a widget. Its page talks to the server extension if it can, and else to us."""

import threading
import time
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from clustersession.client.background_loop import run_blocking
from clustersession.client.connection import Connection
from clustersession.client.screens import kernel_shell
from clustersession.diagnosis.health import job_in_focus
from clustersession.frontends.jupyter.views.overview import summary
from clustersession.frontends.jupyter.views.viewer import Viewer
from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError, ProtocolError

MIME_TYPE = "application/vnd.clustersession.dashboard+json"  # JupyterLab shows it with no kernel
_STATIC = Path(__file__).with_name("static")
_LEASE_SECONDS = 120.0  # a page that is closed says nothing, and one that is hidden says little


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
        self._pages: dict[str, tuple[Viewer, float]] = {}  # and when each was last heard
        self.on_msg(self._hear)

    def __repr__(self) -> str:
        return f"<Dashboard of session {self._connection.name!r}>"

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        snapshot = run_blocking(self._connection.snapshot())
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

    def _hear(self, _: object, content: dict[str, Any], __: object) -> None:
        page = str(content.get("page"))
        if "message" not in content:
            self._drop(page)
            return
        known = self._pages.get(page)
        viewer = known[0] if known else Viewer(lambda text: self._tell(page, text), Path.cwd())
        self._pages[page] = (viewer, time.monotonic())
        with log_and_ignore(ProtocolError):
            viewer.hear(content["message"])

    def _tell(self, page: str, text: str) -> None:
        viewer, heard = self._pages.get(page, (None, 0.0))
        if viewer and _running.is_set():  # what the page says is waiting behind a cell
            self._pages[page] = (viewer, heard := time.monotonic())
        if time.monotonic() - heard > _LEASE_SECONDS:
            self._drop(page)
        else:
            self.send({"page": page, "text": text})

    def _drop(self, page: str) -> None:
        if known := self._pages.pop(page, None):
            known[0].close()


_running = threading.Event()
if _shell := kernel_shell():
    _running.set()
    _shell.events.register("pre_run_cell", lambda _: _running.set())
    _shell.events.register("post_run_cell", lambda _: _running.clear())
