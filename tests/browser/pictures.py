"""python -m tests.browser.pictures takes the manual's pictures anew, of real training."""

import os
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import expect

import clustersession as cs
from tests.browser.lab import Lab, Server, button, chromium, tab
from tests.isolation import leave_the_network

DOCS = Path(__file__).parents[2] / "docs"


def train(session):
    shutil.copy(examples := Path(cs.__file__).parent / "examples/digits.py", "train.py")
    shutil.copy(examples.with_suffix(".csv.gz"), ".")
    for job in session.sweep("train.py", {"--lr": [0.002, 0.05]}, args=["--steps", 700], nodes=1):
        job.wait()
    job = session.run("train.py", args=["--lr", 0.01, "--steps", 9000, "--pause", 0.03])
    job.wait_for(step=200)
    session.kill("node-1")
    job.wait_for(step=330)
    session.scale(3)
    job.wait_for(step=max(600, job.step + 150))


with tempfile.TemporaryDirectory() as folder:
    os.environ["CLUSTERSESSION_HOME"] = f"{folder}/.home"
    os.chdir(folder)
    leave_the_network()
    server = Server(folder)
    try:
        session = cs.start(cs.Local(gpus=0), nodes=3, name="digits", env={"OMP_NUM_THREADS": 1})
        with session, chromium() as browser:
            lab = Lab(browser, server)
            train(session)
            button(lab.open_panel(), "Open the dashboard").click()
            dashboard = lab.page.locator(".cs-tab")
            expect(dashboard.locator('[data-chart="loss"]')).to_be_visible()
            expect(dashboard.get_by_role("log")).to_contain_text("right")
            lab.page.mouse.move(700, 10)
            lab.page.screenshot(path=DOCS / "panel.png")
            tab(dashboard, "Compare").click()
            expect(dashboard.locator("[data-lines]")).to_have_attribute("data-lines", "3")
            dashboard.get_by_label("Smoothing").fill("0.8")
            dashboard.get_by_label("Log scale").check()
            lab.page.set_viewport_size({"width": 1400, "height": 680})
            dashboard.screenshot(path=DOCS / "compare.png")
    finally:
        server.stop()
