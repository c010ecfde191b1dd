"""The debug log can be turned on for a session that is running, and holds every process's lines."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.integration.helpers import PATIENCE
from tests.isolation import until

IGNORE = """
__name__ = "clustersession.example"
from clustersession.model.debug import log_and_ignore
with log_and_ignore(KeyError):
    {}["in a rank"]
"""


def test_any_command_turns_it_on_and_says_where_it_is(light):
    log = light._async._connection.folder.debug_log
    light.run(["true"]).wait(PATIENCE)
    assert not log.exists()

    status = [sys.executable, "-m", "clustersession", "status", "-s", light.name]
    env = {**os.environ, "CLUSTERSESSION_DEBUG": "1"}
    said = subprocess.run(status, env=env, check=True, capture_output=True, text=True).stderr
    assert str(log) in said

    Path("ignore.py").write_text(IGNORE)
    job = light.run("ignore.py", env={"API_TOKEN": "hunter22"})
    job.wait(PATIENCE)
    assert len(job.logs(grep="Ignored in <module>, line 5: KeyError: 'in a rank'")) == 3
    light.kill("node-2")
    until(lambda: "Release(node='node-2'" in log.read_text())
    until(lambda: re.search(r"From node-0: .* Worker \d+: exit=0", log.read_text()))
    assert "hunter22" not in log.read_text()
