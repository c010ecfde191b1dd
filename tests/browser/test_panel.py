import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import clustersession as cs
from tests.browser.lab import button
from tests.integration.helpers import FOREVER, PATIENCE, ray_of, write
from tests.isolation import until


def test_start_watch_kill_rescale_and_reload(lab):
    panel = lab.open_panel()
    expect(panel).to_contain_text("There is none yet")
    panel.get_by_label("Name", exact=True).fill("a/b")
    panel.get_by_label("Nodes", exact=True).fill("3")
    panel.get_by_label("GPUs a node").fill("0")
    button(panel, "Start").click()
    expect(panel.get_by_label("Name", exact=True)).to_have_accessible_description(
        re.compile("cannot be a")
    )
    panel.get_by_label("Name", exact=True).fill("demo")
    panel.get_by_label("Name", exact=True).press("Enter")
    expect(panel.locator("[data-node]")).to_have_count(3)

    session = cs.attach("demo")
    slowly = ["--pause", "0.04"]
    job = session.run("clustersession.examples.digits", module=True, args=slowly, warm=True)
    expect(panel).to_contain_text("3 of 3 ranks live")
    expect(panel).to_contain_text(re.compile(r"Step [\d,]+ of [\d,]+.* to go"))
    expect(panel.get_by_role("img", name="loss so far")).to_be_visible()

    button(panel, "Kill node-1").click()
    lab.confirm("Go back")
    button(panel, "Kill node-1").click()
    assert "with rank 1" in lab.confirm("Kill")
    expect(panel.locator('[data-node="node-1"]')).to_have_count(0)
    expect(panel).to_contain_text(re.compile(r"Recovered in [\d.]+ m?s.*node-1 was killed"))
    button(panel, "Add a node").click()
    expect(panel.locator("[data-rank]")).to_have_count(3)

    button(panel, "Pause job 1").click()
    expect(panel.locator('[data-state="paused"]')).to_have_text(["‖"] * 3)
    button(panel, "Resume job 1").click()
    job.wait_for(step=job.step + 10, timeout=PATIENCE)

    button(panel, "Logs of node-3").click()
    dashboard = lab.page.locator(".cs-tab")
    expect(dashboard.get_by_label("Node to show")).to_have_value("node-3")
    dashboard.get_by_label("Node to show").select_option("node-0")
    expect(dashboard.get_by_role("log")).to_contain_text("right, 3 training")
    chart = dashboard.locator('[data-chart="loss"]')
    drawn = chart.locator("canvas").evaluate("c => c.toDataURL()")
    until(lambda: chart.locator("canvas").evaluate("c => c.toDataURL()") != drawn)

    workspaces = lab.server.folder / ".jupyter/workspaces"
    until(lambda: any('"clustersession:' in path.read_text() for path in workspaces.glob("*")))
    lab.reload()
    expect(dashboard.locator('[data-chart="CPU"] figcaption > span')).to_have_count(3)
    expect(panel.locator("[data-node]")).to_have_count(3)
    button(panel, "Stop session demo").click()
    assert "Job 1 (clustersession.examples.digits) is cancelled" in lab.confirm("Stop")
    expect(panel.get_by_label("Session", exact=True)).to_contain_text("demo (ended)")
    expect(chart).to_be_visible()


@pytest.mark.slow
def test_ray_has_a_section_and_its_workers_have_tiles(lab):
    code = """
        import ray, time
        @ray.remote
        def nap(): time.sleep(600)
        ray.get([nap.remote(), nap.options(num_gpus=2).remote()])
    """
    session = cs.start(cs.Local(gpus=0), nodes=1, warm=False)
    session.run(write("nap.py", code), runtime="ray")
    until(lambda: "nap" in set(session.ranks().role), PATIENCE)
    until(lambda: ray_of(session).dashboard, PATIENCE)
    panel = lab.open_panel()
    expect(panel.get_by_role("region", name="Ray")).to_contain_text(re.compile(r"CPU 1 of \d"))
    expect(panel.locator("[data-role]")).to_have_text(["driver", "nap"])
    expect(panel).to_contain_text("too small or too few for: 1 CPU and 2 GPU")
    expect(panel.get_by_role("link")).to_have_attribute("href", ray_of(session).dashboard)


def test_a_failure_is_shown_in_words_and_as_text(lab):
    code = "import os, time\ntime.sleep(600) if os.environ['RANK'] == '0' else {}['<img src=x>']"
    session = cs.start(cs.Local(gpus=0), nodes=2, warm=False)
    session.run(write("<b>.py", code))
    panel = lab.open_panel()
    expect(panel.get_by_role("alert")).to_have_text(
        "Rank 1 on node-1 raised KeyError: '<img src=x>'."
    )
    expect(panel.locator('[data-state="failed"]')).to_have_text("✕")
    expect(panel.locator("[data-node]").first).to_have_attribute("data-node", "node-1")
    expect(panel).to_contain_text("<b>.py")
    expect(panel.locator("img, b")).to_have_count(0)
    assert panel.locator(".cs-panel").evaluate("p => p.scrollWidth <= p.clientWidth <= 250")


@pytest.mark.slow
def test_it_looks_stale_without_its_server_and_comes_back_with_it(lab):
    session = cs.start(cs.Local(gpus=0), nodes=2, warm=False)
    session.run(FOREVER)
    panel = lab.open_panel()
    expect(panel).to_contain_text("2 of 2 ranks live")
    lab.server.stop()
    expect(panel).to_contain_text("No connection to Jupyter")
    expect(button(panel, "Kill node-0")).to_be_disabled()
    session.kill("node-1")
    lab.server.start()
    expect(panel).to_contain_text("1 of 1 rank live")
    expect(panel.locator(".cs-stale")).to_have_count(0)


@pytest.mark.slow
def test_a_profile_the_keyboard_a_terminal_and_the_cell_that_attaches(lab):
    write("clustersession.toml", "[pair]\nprovider = 'local'\ngpus = 0\nnodes = 2\nwarm = false")
    lab.command("clustersession:start")
    panel = lab.panel
    expect(panel.get_by_label("Where")).to_have_value("pair")
    button(panel, "Start").press("Enter")
    expect(button(panel, "Terminal on node-1")).to_be_enabled()
    panel.get_by_label("Number of nodes").fill("3")
    lab.page.keyboard.press("Enter")
    expect(button(panel, "Terminal on node-2")).to_be_enabled()

    lab.command("clustersession:kill")
    lab.dialog.locator("select").select_option("node-2")
    lab.confirm("Ok")
    expect(lab.dialog).to_contain_text("Kill node-2 of session default?")
    lab.page.keyboard.press("Enter")
    expect(panel.locator("[data-node]")).to_have_count(2)

    button(panel, "Terminal on node-1").click()
    screen = "jupyterapp.shell.currentWidget.content._term?.buffer.active"
    lab.page.wait_for_function(f"{screen}?.cursorY > 0")
    lab.page.keyboard.type("echo $PYTHONPATH$CUDA_VISIBLE_DEVICES. $TERM > typed; exit\n")
    until(lambda: Path("typed").exists() and Path("typed").read_text())

    lab.new_notebook()
    button(panel, "Insert a cell that attaches").click()
    expect(lab.page.locator(".jp-Cell.jp-mod-active")).to_contain_text("%cluster attach default")
    lab.command("notebook:run-cell")
    expect(lab.page.locator(".jp-OutputArea .cs-dashboard")).to_contain_text("2 nodes")


def test_the_palette_acts_on_the_dashboard_in_front_and_names_its_session(lab):
    front, beside = (cs.start(cs.Local(gpus=0), name=n, warm=False) for n in ("front", "beside"))
    expect(lab.open_panel()).to_contain_text("beside")
    lab.command(
        "clustersession:open-dashboard",
        name="front",
        id=front._async._connection.folder.record().id,
    )
    expect(lab.page.locator(".cs-tab")).to_contain_text("1 node")
    lab.command("clustersession:restart")
    assert "of session front" in lab.confirm("Ok")
    expect(lab.dialog).to_contain_text("Restart node-0 of session front?")
    lab.confirm("Restart")
    until(lambda: list(front.nodes().restarts) == [1])
    assert list(beside.nodes().restarts) == [0]
