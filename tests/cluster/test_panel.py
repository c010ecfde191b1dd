import re

import pytest
from playwright.sync_api import expect

import clustersession as cs
from clustersession.host.folders import runtime_folder
from tests.browser.lab import Lab, Server, button, chromium
from tests.cluster.bed import bed, output
from tests.integration.helpers import write

COUNT = """\
import time, clustersession as cs
for step in range(10**6):
    time.sleep(0.1)
    cs.report(step, loss=1 / (1 + step))
"""


@pytest.fixture
def lab(unshared):
    with chromium() as browser:
        server = Server(unshared)
        try:
            yield (opened := Lab(browser, server))
            opened.close()
        finally:
            bed("heal")
            server.stop()


def answer_code(lab):
    expect(lab.dialog).to_contain_text("Verification code")
    lab.dialog.locator("input").fill("123456")
    lab.confirm("Send")


def test_the_form_lists_partitions_and_a_session_behind_a_login_outlasts_its_link(lab):
    panel = lab.open_panel()
    panel.get_by_label("Where").select_option("slurm")
    offers = panel.get_by_label("What you may use")
    expect(offers).to_contain_text("partition short 4 of 4 nodes idle; time 00:01:00")
    offers.get_by_role("button", name="partition short").click()
    expect(panel.get_by_label("Partition", exact=True)).to_have_value("short")

    panel.get_by_label("Where").select_option("ssh")
    panel.get_by_label("Hosts").fill("n2")
    panel.get_by_label("Login host").fill("twofactor-n1")
    button(panel, "Start").click()
    answer_code(lab)
    expect(panel.locator('[data-node="node-0"]')).to_contain_text("ready")
    expect(panel.get_by_role("form", name="New session")).to_be_hidden()

    write("work/count.py", COUNT)
    button(panel, "Run a script").click()
    panel.get_by_label("Script", exact=True).fill("work/count.py")
    lab.page.keyboard.press("Enter")
    job = panel.get_by_role("region", name="Job 1", exact=True)
    expect(job).to_contain_text(re.compile("running.*loss"))

    session_id = cs.attach()._async._connection.folder.record().id
    bed("cut", "login", "n1")
    expect(panel.locator(".cs-stale")).to_have_count(1)
    expect(button(panel, "Cancel job 1")).to_be_disabled()
    lab.picture("link-dropped")
    [master] = runtime_folder().glob(f"{session_id}g-ssh-????????")
    output("ssh", "-S", master, "-O", "exit", "master")  # as its keep-alive would, in time
    bed("heal")
    answer_code(lab)
    expect(panel.locator(".cs-stale")).to_have_count(0)
    expect(lab.dialog).to_have_count(0)
    assert cs.attach().job().attempt == 1
