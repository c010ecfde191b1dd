"""A day's work in one JupyterLab: run, queue, compare, profile and debug."""

import json
import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import clustersession as cs
from tests.browser.lab import Lab, Server, button, tab
from tests.integration.helpers import FOREVER, PATIENCE, write
from tests.isolation import until

TRAIN = """
import argparse, os, time, clustersession as cs
parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float)
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--rest", type=float, default=0.05)
given = parser.parse_args()
print("rate", given.rate, "in", os.path.basename(os.getcwd()), os.environ.get("NOTE"))
for step in range(given.steps):
    time.sleep(given.rest)
    cs.report(step, loss=1 / (1 + given.rate * step), rate=given.rate, total_steps=given.steps)
"""
SPIKY = """
import clustersession as cs
for step in range(5000):
    cs.report(step, loss={1234: 900, 3210: float("nan")}.get(step, 1), fine=step)
"""
LOOP = """
import time, torch
from clustersession import elastic
net = torch.nn.Linear(4, 1)
loop = elastic.Loop(net, torch.optim.SGD(net.parameters(), lr=0.01))
for step in loop.steps(10**6):
    with step:
        (loss := loop.model(torch.ones(4)).square().sum()).backward()
        step.update()
        step.report(loss=loss)
    time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def _shared(browser, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("lab"))
    try:
        with cs.start(cs.Local(gpus=0), nodes=2, name="day", warm=False) as session:
            yield Lab(browser, server), session
    finally:
        server.stop()
    server.check_log()


@pytest.fixture
def session(_shared):
    _, session = _shared
    session.scale(2, timeout=PATIENCE)
    yield session
    for job in reversed(session.jobs()):
        job.cancel(timeout=PATIENCE)


@pytest.fixture
def lab(_shared, session, monkeypatch, _in_a_fresh_folder):
    """Its panel is open on the session."""
    lab, _ = _shared
    monkeypatch.chdir(lab.server.folder)
    lab.command("clustersession:show-panel")
    lab.panel.get_by_label("Session", exact=True).select_option("day")
    yield lab
    lab.clear()


def card(lab, job):
    return lab.panel.get_by_role("region", name=f"Job {job}", exact=True)


def next_job(session):
    return len(session.jobs()) + 1


def test_run_from_the_file_browser_and_again_by_keyboard(lab, session):
    write("project/train.py", TRAIN)
    first, keyboard = next_job(session), lab.page.keyboard
    lab.command("filebrowser:go-to-path", path="project")
    lab.page.locator(".jp-DirListing-item", has_text="train.py").click(button="right")
    lab.page.get_by_role("menuitem", name="Run on Cluster…").click()
    form = lab.panel.get_by_role("form", name="New job")
    expect(form.get_by_label("Script", exact=True)).to_have_value("project/train.py")
    expect(form.get_by_label("Arguments")).to_be_focused()
    keyboard.type("--rate 1 --steps 4")
    keyboard.press("Tab")
    keyboard.type("many\n")
    expect(form.get_by_label("Nodes to use")).to_be_focused()
    expect(form).to_contain_text("'many' is not a whole number")
    form.get_by_text("More settings").click()
    form.get_by_label("Variables").fill("NOTE='a b'")
    form.get_by_label("Nodes to use").fill("1")
    lab.picture("run-form")
    keyboard.press("Enter")
    expect(card(lab, first)).to_contain_text(re.compile("succeeded.*Step 3, the last.*loss 0.25"))
    assert list(session.job().logs().text) == ["rate 1.0 in project a b"]

    button(lab.panel, f"Run job {first} again").press("Enter")
    expect(form.get_by_label("Arguments")).to_have_value("--rate 1 --steps 4")
    expect(form.get_by_label("Arguments")).to_be_focused()
    keyboard.press("End")
    keyboard.type(" --rate 3\n")
    expect(card(lab, first + 1)).to_contain_text(re.compile("succeeded.*loss 0.1"))
    assert list(session.job().logs().text) == ["rate 3.0 in project a b"]


def test_run_from_the_editor_and_a_traceback_leads_back_to_its_line(lab, session):
    write("faulty.py", "print('old')")
    lab.command("docmanager:open", path="faulty.py")
    editor = lab.page.locator(".jp-FileEditor .cm-content")
    expect(editor).to_contain_text("old")
    editor.fill(f"def fail():\n    pass\n    raise ValueError('{'long ' * 30}')\nfail()\n")
    job = next_job(session)
    button(lab.page.locator(".jp-Document"), "Run on Cluster…").click()
    expect(lab.panel.get_by_label("Arguments")).to_be_focused()
    lab.page.keyboard.press("Enter")
    evidence = card(lab, job).locator("pre")
    expect(evidence).to_contain_text("ValueError: long long")
    assert evidence.evaluate("e => e.scrollWidth <= e.clientWidth")
    lab.picture("traceback")
    lab.command("application:close-all")
    expect(editor).to_have_count(0)
    evidence.get_by_role("link", name="line 3").press("Enter")
    lab.page.wait_for_function(
        "jupyterapp.shell.currentWidget?.content?.editor?.getCursorPosition().line === 2"
    )


def test_jobs_run_side_by_side_and_wait_in_a_queue(lab, session):
    one, two, three, four = session.sweep(
        write("train.py", TRAIN), {"--rate": [1, 2, 3, 4]}, nodes=1
    )
    rows = lab.panel.locator(".cs-jobs li")
    for place, state in enumerate(["running", "running", "queued, no. 1", "queued, no. 2"]):
        expect(rows.nth(place)).to_contain_text(re.compile(f"{state}.*--rate {place + 1}"))
    rows.nth(1).get_by_role("button").press("Enter")
    expect(card(lab, two.id)).to_contain_text("Step")
    button(lab.panel, "Open the dashboard").click()
    dashboard = lab.page.locator(".cs-tab")
    expect(dashboard.get_by_role("log").locator("div > span")).to_have_text([re.compile("rate 2")])
    lab.picture("queue")
    node = session.ranks().set_index("job").node[one.id]
    button(lab.panel, f"Kill {node}").click()
    assert f"last node of Job {one.id}" in lab.confirm("Go back")

    rows.nth(2).get_by_role("button").click()
    button(card(lab, three.id), f"Cancel job {three.id}").click()
    assert "It leaves the queue" in lab.confirm("Cancel job")
    button(dashboard, f"Cancel job {two.id}").click()
    lab.confirm("Cancel job")
    expect(lab.panel.locator(f'[data-job="{four.id}"]')).to_contain_text("running")
    dashboard.get_by_label("Job to show").select_option(str(four.id))
    expect(dashboard.get_by_role("log").locator("div > span")).to_have_text([re.compile("rate 4")])
    assert (one.state, one.attempt) == ("running", 1)


def test_charts_have_every_value_of_their_own_job_and_its_spikes(lab, session):
    few = "import clustersession as cs\nfor i in range(49): cs.report(i, loss=100 - i)"
    session.run(write("spiky.py", SPIKY), nodes=1).wait()
    button(lab.panel, "Open the dashboard").click()
    dashboard = lab.page.locator(".cs-tab")
    dashboard.get_by_label("Job to show").select_option(str(session.job().id))
    loss = dashboard.locator('[data-chart="loss"]')
    expect(loss.locator(".cs-plot")).to_have_attribute("data-signs", "nan")
    expect(dashboard.locator('[data-chart="fine"] figcaption')).to_have_text("[0] 4999")
    assert int(loss.get_attribute("data-points")) < 500
    assert int(loss.locator(".cs-plot").get_attribute("data-top")) >= 900
    lab.picture("spike")

    session.run(write("few.py", few))
    expect(loss).to_have_attribute("data-points", "49")
    expect(loss.locator("figcaption > span")).to_have_text(["[0] 52", "[1] 52"])
    expect(dashboard.locator('[data-chart="fine"]')).to_have_count(0)
    expect(dashboard.locator(".cs-values")).to_have_text("loss 52")
    expect(dashboard.locator(".cs-progress")).to_contain_text(f"Step {session.job().step},")


@pytest.mark.parametrize("theme", ["Light", "Dark"])
def test_the_jobs_of_an_ended_session_are_compared(lab, theme):
    write("train.py", TRAIN)
    if not Path("ran").exists():
        with cs.start(cs.Local(gpus=0), nodes=2, name="past", warm=False) as past:
            for rate in (0.1, 0.3):
                past.run("train.py", args=["--rate", rate, "--steps", 31, "--rest", 0.01]).wait()
            struck = past.run("train.py", args=["--rate", 0.03])
            struck.wait_for(step=10, timeout=PATIENCE)
            past.kill("node-1")
            until(lambda: (struck.history().attempt == 2).sum() > 10)
        Path("ran").touch()
    lab.set_theme(theme)
    lab.panel.get_by_label("Session", exact=True).select_option("past")
    button(lab.panel, "Compare jobs").click()
    dashboard = lab.page.locator(".cs-tab")
    chart, plot = dashboard.locator('[data-chart="loss"]'), dashboard.locator(".cs-plot")
    expect(chart).to_have_attribute("data-lines", "3")
    expect(plot).to_have_attribute("data-signs", "kill")
    expect(dashboard.locator('[data-job="1"]')).to_contain_text(re.compile(r"--rate 0.1.*0\.25$"))
    lab.picture(f"compare-{theme}")
    assert lab.is_dark(dashboard) == (theme == "Dark")

    def redrawn(change):
        before = chart.locator("canvas").evaluate("c => c.toDataURL()")
        change()
        until(lambda: chart.locator("canvas").evaluate("c => c.toDataURL()") != before)

    redrawn(lambda: dashboard.get_by_label("Smoothing").press("End"))
    redrawn(lambda: dashboard.get_by_label("Horizontal axis").press("ArrowDown"))
    redrawn(lambda: dashboard.get_by_label("Log scale").press("Space"))
    expect(plot).to_have_attribute("data-scale", "log")
    dashboard.locator('[data-job="3"] input').press("Space")
    expect(chart).to_have_attribute("data-lines", "2")
    expect(plot).to_have_attribute("data-signs", "")
    dashboard.get_by_label("Value", exact=True).select_option("rate")
    expect(dashboard.locator('[data-chart="rate"]')).to_be_visible()
    tab(dashboard, "Compare").press("ArrowLeft")
    expect(dashboard.get_by_role("log")).to_contain_text("rate 0.03")


def test_a_loop_is_profiled_and_paused(lab, session):
    lab.set_theme("Dark")
    job = session.run(write("loop.py", LOOP))
    job.wait_for(step=1, timeout=PATIENCE)
    button(lab.panel, f"Profile job {job.id}").press("Enter")
    dashboard = lab.page.locator(".cs-tab")
    expect(dashboard.get_by_role("table")).to_contain_text("aten::addmm")
    expect(dashboard.get_by_label("Rank to show").locator("option")).to_have_count(2)
    lab.picture("profile")
    link = dashboard.get_by_role("link", name="Download the trace")
    with lab.page.expect_download() as download:
        link.click()
    assert "aten::addmm" in str(json.loads(Path(download.value.path()).read_text())["traceEvents"])
    stranger = lab.page.context.browser.new_context()
    assert stranger.request.get(link.get_attribute("href"), max_redirects=0).status in (302, 403)
    stranger.close()

    tab(dashboard, "Training").click()
    button(dashboard, f"Pause job {job.id}").click()
    expect(card(lab, job.id)).to_contain_text(re.compile("paused"))
    until(lambda: f"Step {job.step:,} of" in card(lab, job.id).inner_text())
    button(lab.panel, f"Resume job {job.id}").click()
    job.wait_for(step=job.step + 50, timeout=PATIENCE)
    expect(dashboard.locator('[data-chart="loss"] .cs-plot')).to_have_attribute(
        "data-signs", "pause resume"
    )
    lab.picture("paused")
    assert job.attempt == 1


def test_a_breakpoint_gives_a_prompt_in_the_panel(lab, session):
    code = """\
        import os
        x = 21 * int(os.environ["RANK"])
        if x:
            breakpoint()
            x += 1
        print(x)
    """
    job = session.run(write("stops.py", code))
    debugger = lab.panel.get_by_role("group", name="Debugger")
    expect(debugger).to_contain_text(re.compile(r"Rank 1 on node-\d is stopped at stops.py:[45]"))
    expect(lab.panel.locator('[data-state="breakpoint"]')).to_have_attribute("data-rank", "1")
    for line, answer in (("p x * 2", "42"), ("x = 7 * 11", "11\n"), ("p x, '<b>'", "(77, '<b>')")):
        expect(debugger.locator("form")).to_have_attribute("aria-busy", "false")
        debugger.get_by_label("Debugger command").fill(line)
        lab.page.keyboard.press("Enter")
        expect(debugger.get_by_role("log")).to_contain_text(answer)
    lab.picture("debugger")
    debugger.get_by_role("link").click()
    expect(lab.page.locator(".jp-FileEditor")).to_contain_text("breakpoint()")
    button(debugger, "Continue").click()
    job.wait(timeout=PATIENCE)
    assert list(job.logs(rank=1, tail=1).text) == ["78"]


def test_a_filter_says_how_many_lines_it_does_not_show(lab, session):
    code = """
        import random, string
        for n in range(6036):
            print("odd" if n % 2 else "even", "".join(random.choices(string.ascii_uppercase, k=9)))
    """
    job = session.run(write("lines.py", code), nodes=1)
    job.wait()
    expect(card(lab, job.id)).to_contain_text("succeeded")
    button(lab.panel, "Open the dashboard").click()
    lab.page.locator(".cs-tab").get_by_label("Search the logs").fill("odd ")
    expect(lab.page.locator(".cs-count")).to_have_text(
        re.compile(r"The last [\d,]+ of 3,018 matching lines")
    )


def test_two_notebooks_keep_to_their_sessions_and_watching_changes_neither(lab, session):
    with cs.start(cs.Local(gpus=0), name="other", warm=False) as other:
        jobs = {}
        for each in (session, other):
            jobs[each.name] = each.run(FOREVER, name=f"of-{each.name}")
            lab.new_notebook()
            lab.run_cell(f"%load_ext clustersession\n%cluster attach {each.name}")
            shown = lab.in_front().locator(".cs-dashboard")
            expect(shown.get_by_label("Job to show")).to_contain_text(f"of-{each.name}")
            expect(shown.locator("[data-node]")).to_have_count(0)
            expect(shown.locator('[data-chart="CPU"]')).to_be_visible()
            lab.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        lab.picture("notebook")
        assert re.search(r"running.*As of 20\d\d-", Path("Untitled1.ipynb").read_text(), re.DOTALL)
        lab.run_cell("%cluster cancel")
        until(lambda: jobs["other"].state == "cancelled")
        assert jobs["day"].state == "running"
        lab.clear()

    jobs["day"].cancel()
    lab.command("docmanager:open", path="Untitled.ipynb")
    expect(lab.page.locator(".jp-NotebookPanel .cs-heading")).to_contain_text("cancelled")
    lab.page.wait_for_function(
        "jupyterapp.shell.currentWidget.sessionContext.session?.kernel?.status === 'idle'"
    )
    assert not lab.page.evaluate("jupyterapp.shell.currentWidget.context.model.dirty")


def test_a_start_that_fails_keeps_the_form_and_shows_the_field(lab):
    config = write("ssh_config", "Host hidden\n  ProxyCommand no-such-proxy %h\n").absolute()
    lab.page.set_viewport_size({"width": 1400, "height": 500})
    lab.command("clustersession:start")
    form = lab.panel.get_by_role("form", name="New session")
    form.get_by_label("Where").select_option("ssh")
    form.get_by_label("Name", exact=True).fill("far")
    form.get_by_text("More settings").click()
    form.locator('[name="config"]').fill(os.fspath(config))
    button(form, "Start").click()
    hosts = form.get_by_label("Hosts", exact=True)
    expect(form.get_by_text("needs “Hosts”")).to_be_in_viewport()
    expect(hosts).to_be_focused()
    lab.page.keyboard.type("hidden\n")
    expect(hosts).to_have_accessible_description(re.compile("ProxyCommand runs no-such-proxy"))
    expect(hosts).to_be_in_viewport()
    lab.picture("start-failed")
    button(lab.panel, "Hide the form").click()
