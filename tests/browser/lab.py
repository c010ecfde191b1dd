"""A real JupyterLab under a base URL, and a real browser on it."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.integration.helpers import PATIENCE
from tests.isolation import until

TOKEN = "test-token"
VIEWPORT = {"width": 1400, "height": 900}
# jsonschema does without this optional package, whose import is half of the server's start.
_LAUNCH = """
import runpy, sys
sys.modules["rfc3987_syntax"] = None
runpy.run_module("jupyterlab", run_name="__main__", alter_sys=True)
"""
expect.set_options(timeout=1000 * int(os.environ.get("PATIENCE", PATIENCE)))


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def tab(dashboard, name):
    return dashboard.get_by_role("tab", name=name)


class Server:
    def __init__(self, folder, *options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder, self.options = Path(folder), options
        self.url = f"http://127.0.0.1:{self.port}/user/me/"
        settings = {
            "JUPYTERLAB_SETTINGS/@jupyterlab/apputils-extension/notification.jupyterlab-settings": {
                "fetchNews": "false"
            },
            "JUPYTER_CONFIG/labconfig/page_config.json": {
                "disabledExtensions": {"ipyparallel-labextension": True},
                "buildCheck": False,
            },
            "JUPYTER_CONFIG/jupyter_server_config.json": {
                "ServerApp": {"jpserver_extensions": {"ipyparallel": False}},
                "LanguageServerManager": {"autodetect": False},
            },
        }
        for name, content in settings.items():
            (path := self.folder / ".jupyter" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(content))
        self.start()

    def start(self):
        own = {
            f"{name}_DIR": str(self.folder / ".jupyter" / name)
            for name in ("JUPYTER_CONFIG", "JUPYTER_DATA", "JUPYTER_RUNTIME", "JUPYTERLAB_SETTINGS")
        }
        argv = [
            *(sys.executable, "-c", _LAUNCH, "--allow-root", "--no-browser", "--ip=127.0.0.1"),
            *(
                f"--port={self.port}",
                "--ServerApp.port_retries=0",
                "--ServerApp.base_url=/user/me/",
            ),
            *(f"--IdentityProvider.token={TOKEN}", "--LabApp.expose_app_in_browser=True"),
            *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            f"--LabApp.workspaces_dir={self.folder}/.jupyter/workspaces",
        ]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with (self.folder / ".lab.log").open("a") as log:
            self.process = subprocess.Popen(
                [*argv, *self.options],
                cwd=self.folder,
                env={**os.environ, **own, "PATH": path, "SHELL": "/bin/sh"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        until(self._answers)

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE)

    def check_log(self):
        """It holds no traceback of ours."""
        lines = (self.folder / ".lab.log").read_text().splitlines()
        assert [x for x in lines if x.lstrip().startswith("File") and "clustersession/" in x] == []

    def _answers(self):
        assert self.process.poll() is None, (self.folder / ".lab.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program) as browser,
    ):
        yield browser


class Lab:
    def __init__(self, browser, server):
        self.server = server
        self.page = browser.new_context(viewport=VIEWPORT).new_page()
        self.page.set_default_timeout(1000 * int(os.environ.get("PATIENCE", PATIENCE)))
        self.errors = []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.goto(f"{server.url}lab?reset&token={TOKEN}")
        self.panel = self.page.locator("#clustersession-panel")
        self.dialog = self.page.locator(".jp-Dialog")
        self._settle()

    def close(self):
        self.page.context.close()
        assert [error for error in self.errors if "clustersession" in error] == []

    def clear(self):
        """Ready for another test."""
        self.page.evaluate("""() => {
            for (const widget of [...jupyterapp.shell.widgets("main")]) widget.dispose();
            return jupyterapp.serviceManager.sessions.shutdownAll();
        }""")
        self.page.set_viewport_size(VIEWPORT)
        assert [error for error in self.errors if "clustersession" in error] == []

    def set_theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        body = self.page.locator("body")
        expect(body).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        self._settle()

    def is_dark(self, place):
        """Light text on a dark ground. It fails where the two are alike."""
        style = place.evaluate("e => ['color', 'backgroundColor'].map(n => getComputedStyle(e)[n])")
        text, ground = (int(re.findall(r"\d+", colour)[0]) for colour in style)
        assert abs(text - ground) > 150
        return text > ground

    def picture(self, name):
        """PICTURES names a folder for them, to look at after a change."""
        if folder := os.environ.get("PICTURES"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))

    def reload(self):
        self.page.goto(f"{self.server.url}lab")
        self._settle()

    def command(self, name, /, **args):
        self.page.evaluate("([n, a]) => void jupyterapp.commands.execute(n, a)", [name, args])

    def in_front(self):
        front = self.page.evaluate("jupyterapp.shell.currentWidget.id")
        return self.page.locator(f'[id="{front}"]')

    def open_panel(self):
        self.page.locator('[data-id="clustersession-panel"]').click()
        return self.panel

    def confirm(self, verb):
        """Returns what the dialog said."""
        said = self.dialog.inner_text()
        self.dialog.get_by_role("button", name=verb, exact=True).click()
        return said

    def new_notebook(self):
        self.page.evaluate(
            "jupyterapp.commands.execute('notebook:create-new', {kernelName: 'python3', cwd: '/'})"
            ".then((made) => made.revealed).then(() => {})"
        )
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def run_cell(self, source):
        """At the top, since a notebook takes what is scrolled away out of the page."""
        self.page.evaluate("jupyterapp.commands.execute('notebook:insert-cell-above')")
        self.page.evaluate(
            "s => jupyterapp.shell.currentWidget.content.activeCell.model.sharedModel.setSource(s)",
            source,
        )
        self.command("notebook:run-cell")

    def _settle(self):
        self.page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
