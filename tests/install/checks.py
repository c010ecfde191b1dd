"""What any installed copy must do. Its name keeps it out of `make test`."""

import subprocess
import sys
from pathlib import Path

from playwright.sync_api import expect

import clustersession as cs
from tests.browser.conftest import _in_a_fresh_folder, browser, home, lab, server  # noqa: F401
from tests.browser.test_panel import button


def test_the_installed_copy_is_the_one_tested():
    assert Path(cs.__file__).is_relative_to(sys.prefix)


def test_the_demo_runs():
    said = subprocess.check_output([Path(sys.prefix, "bin/clustersession"), "demo"], text=True)
    assert "Largest difference in any of the" in said


def test_the_panel_and_the_dashboard_load_and_steer(lab):  # noqa: F811
    cs.start(cs.Local(gpus=0), nodes=2, warm=False)
    panel = lab.open_panel()
    expect(panel.locator("[data-node]")).to_have_count(2)
    button(panel, "Kill node-1").click()
    lab.confirm("Kill")
    expect(panel.locator("[data-node]")).to_have_count(1)

    lab.new_notebook()
    lab.run_cell("import clustersession as cs\ncs.attach().dashboard()")
    dashboard = lab.page.locator(".jp-OutputArea .cs-dashboard")
    dashboard.get_by_role("tab", name="Nodes").click()
    expect(button(dashboard, "Kill node-0")).to_be_visible()
