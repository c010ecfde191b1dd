import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import clustersession as cs
from clustersession.frontends.cli import follow
from clustersession.frontends.cli.main import verbs
from tests.integration.helpers import PATIENCE, controller_pid, printed
from tests.isolation import is_running, until

OWN_MOUNTS = ["unshare", "--mount", *["--map-root-user"] * (os.getuid() != 0)]


def cli(*words, typed=None):
    return CliRunner().invoke(verbs, words, input=typed, catch_exceptions=False).stdout


def test_a_flood_is_stored_whole_and_can_be_searched(light, monkeypatch):
    job = light.run(["seq", "-f", "line %.0f", "100000"])
    job.wait_for(log=r"^line 9{5}$", timeout=PATIENCE)
    job.wait(PATIENCE)
    assert printed(job, rank=1) == [f"line {number}" for number in range(1, 100_001)]
    assert sorted(job.logs(grep=r"e 4242\b").node) == ["node-0", "node-1", "node-2"]
    assert printed(job, node="node-2", grep=r"(\d)\1{4}", tail=2) == ["line 99999", "line 100000"]
    light.stop()
    monkeypatch.setattr(follow, "_FOLDED_AT_ONCE", 1000)
    assert len(cli("logs", "--session", light.name, "--rank", "0").splitlines()) == 100_000


def test_commands_and_waits_end_in_a_flood_that_does_not(light):
    job = light.run(["sh", "-c", "while :; do seq 50000; sleep 0.1; done"], nodes=(1, 3))
    job.wait_for(log="^50000$", timeout=PATIENCE)
    with pytest.raises(cs.Timeout):
        job.wait_for(log=r"\s", timeout=0.2)
    light.kill("node-0", timeout=PATIENCE)
    assert len(job.logs(tail=5)) == 5


def test_a_line_of_100_mb_is_cut_with_a_notice(light):
    line = "head -c 100000000 /dev/zero | tr '\\0' x"
    job = light.run(["sh", "-c", f"{line}; echo; echo next; {line}"], nodes=1)
    job.wait(PATIENCE)
    first, between, last = printed(job)
    assert (between, last) == ("next", first)
    assert first.count("x") + int(re.search(r"\[(\d+) more bytes were dropped", first)[1]) == 10**8
    assert len(first) < 2 << 20


@pytest.mark.slow
def test_training_goes_on_while_the_disks_are_full():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for the sockets' sake
        mounting = " ".join([*OWN_MOUNTS, "mount", "-t", "tmpfs", "tmpfs", folder])
        if subprocess.getstatusoutput(mounting)[0]:
            pytest.skip("this user cannot mount a disk to fill")
        program = [sys.executable, "-m", "tests.programs.full_disk", folder]
        env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
        subprocess.run([*OWN_MOUNTS, *program], env=env, check=True)


def test_prune_removes_only_sessions_that_ended_long_enough_ago(home):
    def prune(*words):
        return [each["name"] for each in json.loads(cli("prune", "--json", *words))]

    for name in ("old", "recent"):
        cs.start(cs.Local(gpus=0), name=name, warm=False).stop()
    os.utime(home / "sessions/old/1/final.json", (0, 0))
    [bundle] = home.parent.glob("*/bundle-*")
    os.utime(bundle, (0, 0))
    with cs.start(cs.Local(gpus=0), name="orphan", warm=False) as orphan:
        until(lambda: bundle.stat().st_mtime)  # a new agent renews the bundle that it runs from
        os.utime(bundle, (0, 0))
        os.kill(controller := controller_pid(orphan), signal.SIGKILL)
        until(lambda: not is_running(controller))
        assert prune() == ["old"]
        assert "Nothing was removed" in cli("prune", typed="n\n")
        assert prune("--yes", "--older-than", "0", "old", "orphan") == ["old"]
        with pytest.raises(cs.BadInput, match="did you mean 'recent'"):
            prune("recnt")
        assert list(orphan.nodes().state) == ["ready"]
    assert {"old", "recent"} & {session.name for session in cs.sessions()} == {"recent"}
    assert prune("--yes") == [bundle.name]
    assert not bundle.exists()


def test_a_pruned_sessions_handle_does_not_reach_the_next_of_its_name():
    (old := cs.start(cs.Local(gpus=0), name="again", warm=False)).stop()
    cli("prune", "--yes", "--older-than", "0", "again")
    with pytest.raises(cs.ClusterError, match="was pruned"):
        old.nodes()
    with cs.start(cs.Local(gpus=0), name="again", warm=False) as new:
        with pytest.raises(cs.ClusterError, match="was pruned"):
            old.stop()
        assert new.state == "ready"
