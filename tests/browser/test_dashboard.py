import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import clustersession as cs
from tests.browser.lab import Lab, Server, button, tab
from tests.integration.helpers import FOREVER, write
from tests.isolation import until

ATTACH = "import clustersession as cs, ipywidgets, os, time\ns = cs.attach()\n"
BUSY = "open('busy', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.01)"
CHATTER = r"""
import os, time, clustersession as cs
rank = int(os.environ["RANK"])
print("\x1b[31mred\x1b[0m <script>alert(1)</script>")
for _ in range(5):
    print("again")
print(f"I am number {rank}.")
for step in range(10**6):
    time.sleep(0.05)
    cs.report(step, loss=1 / (step + 1) + (rank == 7), total_steps=10**6)
"""


@pytest.fixture
def session(server):
    return cs.start(cs.Local(gpus=0), nodes=3, warm=False)


def test_logs_fold_filter_and_search_and_charts_share_a_cursor_and_zoom(lab, session):
    job = session.run(write("chatter.py", CHATTER), ranks_per_node=4)
    button(lab.open_panel(), "Open the dashboard").click()
    dashboard = lab.page.locator(".cs-tab")
    log = dashboard.get_by_role("log")
    dashboard.get_by_label("Ranks to show").fill("5")
    red = "red <script>alert(1)</script>"
    expect(log.locator("div > span")).to_have_text([red, "again×5", "I am number 5."])  # noqa: RUF001
    colours = [
        log.get_by_text(t).evaluate("e => getComputedStyle(e).color")
        for t in (re.compile("^red$"), "I am")
    ]
    assert colours[0] != colours[1]
    dashboard.get_by_label("Ranks to show").fill("")
    dashboard.get_by_label("Search the logs").fill("NUMBER 1")
    expect(log.locator("div > span")).to_have_count(3)
    dashboard.get_by_label("Ranks to show").fill("five")
    expect(dashboard).to_contain_text("such as 0,2-3")

    loss = dashboard.locator('[data-chart="loss"]')
    expect(loss.locator("figcaption > span")).to_have_text(
        [re.compile(w) for w in ("90%", "median", r"^\[7\] 1")]
    )
    until(lambda: int(loss.get_attribute("data-points")) >= 8)
    job.cancel()  # so that the chart holds still, however long the rest takes
    expect(dashboard).to_contain_text("cancelled")
    area = loss.locator(".u-over").bounding_box()
    # Near the end, since ranks that start slowly have no step in the first part.
    lab.page.mouse.move(area["x"] + area["width"] * 0.9, area["y"] + 20)
    expect(dashboard.locator(".cs-at")).to_contain_text("step")
    expect(dashboard.locator('[data-chart="CPU"] .u-cursor-x')).not_to_have_class(
        re.compile("u-off")
    )
    whole = int(loss.get_attribute("data-points"))
    lab.page.mouse.down()
    lab.page.mouse.move(area["x"] + area["width"] * 0.6, area["y"] + 20, steps=4)
    lab.page.mouse.up()
    expect(dashboard.get_by_label("Time to show")).to_have_value("zoomed")
    until(lambda: 0 < int(loss.get_attribute("data-points")) < whole)


@pytest.mark.slow
@pytest.mark.parametrize("shown", ["s", "ipywidgets.VBox([s.dashboard()])"])
def test_buttons_work_while_a_cell_is_busy(lab, session, shown):
    session.run(FOREVER)
    lab.new_notebook()
    lab.run_cell(f"{ATTACH}display({shown})\n{BUSY}")
    dashboard = lab.page.locator(".jp-OutputArea .cs-dashboard")
    until(Path("busy").exists)
    tab(dashboard, "Nodes").click()
    button(dashboard, "Kill node-1").click()
    button(lab.page.get_by_role("dialog"), "Kill").click()
    expect(dashboard).to_contain_text("2 of 2 ranks live")
    until(lambda: list(session.nodes().node) == ["node-0", "node-2"])
    Path("go").touch()


@pytest.mark.slow
def test_a_displayed_job_outlasts_its_kernel_and_is_saved_as_a_summary(lab, session):
    job = session.run(FOREVER)
    lab.new_notebook()
    lab.run_cell(f"{ATTACH}s.job()")
    dashboard = lab.page.locator(".jp-OutputArea .cs-dashboard")
    expect(dashboard).to_contain_text("3 of 3 ranks live")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    job.cancel()
    expect(dashboard).to_contain_text("cancelled")

    def saved():
        lab.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        [output] = json.loads(Path("Untitled.ipynb").read_text())["cells"][0]["outputs"]
        return "".join(output["data"]["text/plain"]), "".join(output["data"]["text/html"])

    until(lambda: all("cancelled" in form for form in saved()))
    foreign = re.sub(r'"made": [\d.]+', '"made": 0', Path("Untitled.ipynb").read_text())
    Path("foreign.ipynb").write_text(foreign.replace(f'"name": "{session.name}"', '"name": "gone"'))
    lab.command("docmanager:open", path="foreign.ipynb")
    expect(lab.page.locator(".jp-RenderedHTML:visible")).to_contain_text("job 1 (sleep): cancelled")
    expect(lab.page.locator(".jp-RenderedHTML:visible")).to_contain_text("As of 20")


@pytest.mark.slow
def test_without_the_server_extension_it_goes_through_the_kernel(browser, tmp_path):
    server = Server(tmp_path, "--ServerApp.jpserver_extensions=clustersession=False")
    try:
        with cs.start(cs.Local(gpus=0), nodes=3, warm=False) as session:
            lab = Lab(browser, server)
            expect(lab.open_panel()).to_contain_text("The server extension is not running")
            lab.new_notebook()
            lab.run_cell("%load_ext clustersession\n%cluster dashboard")
            dashboard = lab.page.locator(".jp-OutputArea .cs-dashboard")
            tab(dashboard, "Nodes").click()
            button(dashboard, "Kill node-2").click()
            button(lab.page.get_by_role("dialog"), "Kill").click()
            expect(dashboard.locator("[data-node]")).to_have_count(2)

            lab.run_cell(f"import os, time\n{BUSY}\ntime.sleep(6)")
            until(Path("busy").exists)
            session.run(FOREVER)
            expect(dashboard).to_contain_text("2 of 2 ranks live")
            button(dashboard, "Kill node-1").click()
            button(lab.page.get_by_role("dialog"), "Kill").click()
            Path("go").touch()
            expect(dashboard).to_contain_text("late, so nothing was done")
            assert len(session.nodes()) == 2
            lab.close()
    finally:
        server.stop()


def test_two_jobs_side_by_side(lab, session):
    session.run(["true"]).wait()
    session.run(
        write("diverge.py", CHATTER.replace("1 / (step + 1)", "(step < 40 or float('nan'))"))
    )
    lab.new_notebook()
    lab.run_cell(f"{ATTACH}display(s.job(2), s.job(1))")
    new, old = (lab.page.locator(".jp-OutputArea .cs-dashboard").nth(n) for n in (0, 1))
    expect(new.get_by_role("alert")).to_contain_text("reports a loss of nan")
    expect(new.locator('[data-chart="loss"]')).to_contain_text("not finite")
    new.get_by_label("Time to show").select_option("Last minute")
    chart = new.locator('[data-chart="CPU"]')
    points = int(chart.get_attribute("data-points"))
    until(lambda: int(chart.get_attribute("data-points")) > points + 1)
    tab(new, "Nodes").click()
    tab(old, "Nodes").click()
    new.get_by_label("Colour ranks by").press("m")
    expect(new.get_by_label("Colour ranks by")).to_have_value("Memory")
    button(old, f"Stop session {session.name}").click()
    assert "Job 2 (diverge.py) is cancelled" in lab.confirm("Go back")
    expect(old.locator("[data-rank]")).to_have_count(0)
