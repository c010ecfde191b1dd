"""What every provider must do alike."""

import os
import sys
from pathlib import Path

import pytest

import clustersession as cs
from tests.cluster.bed import bed, host_of, provider
from tests.integration.helpers import (
    FOREVER,
    PATIENCE,
    controller_pid,
    finish_with_the_plain_weights,
    hit_node,
    messages,
    printed,
    ranks_when,
    train_on,
    write,
)
from tests.isolation import until
from tests.programs.training import train

every_provider = pytest.mark.parametrize(
    "kind", ["local", "ssh", "slurm", "command", "ec2"], indirect=True
)


@pytest.fixture
def kind(request):
    if request.param == "ec2":
        request.getfixturevalue("cloud")
    return request.param


@every_provider
def test_nodes_come_change_and_go_under_a_running_job(kind):
    with cs.start(provider(kind), nodes=2, warm=False, env={"GREETING": 'it\'s "$1" `x`'}) as s:
        job = s.run(["sh", "-c", 'echo "$RANK/$WORLD_SIZE $GREETING"; exec sleep 600'])
        job.wait_for(log='^1/2 it\'s "\\$1" `x`$', timeout=PATIENCE)
        s.scale(3, timeout=PATIENCE)
        before = ranks_when(s, 3)
        s.restart("node-1", timeout=PATIENCE)
        assert not set(ranks_when(s, 3, before.attempt[0] + 1).pid[1:2]) & set(before.pid[1:2])
        s.kill("node-0", timeout=PATIENCE)
        assert list(ranks_when(s, 2).node) == ["node-1", "node-2"]
        s.scale(0, timeout=PATIENCE)
        assert job.state == "waiting"
        s.scale(1, timeout=PATIENCE)
        assert list(ranks_when(s, 1).node) == ["node-3"]
    assert job.state == "cancelled"


@every_provider
def test_any_bytes_cross_the_link_and_a_new_controller_adopts_the_nodes(kind):
    with cs.start(provider(kind), nodes=2, warm=False) as s:
        noise = bytes(range(256)) * 4096 + os.urandom(1 << 20)
        assert s.run(lambda data: data[::-1], args=[noise]).wait(PATIENCE) == [noise[::-1]] * 2
        job = s.run(FOREVER)
        before = ranks_when(s, 2)
        os.kill(controller_pid(s), 9)
        s.scale(3, timeout=PATIENCE)
        assert list(ranks_when(s, 3).node[:2]) == list(before.node)
        assert messages(s, "node_lost") == []
        job.cancel(timeout=PATIENCE)


@every_provider
def test_a_shell_runs_in_the_ranks_folder_and_environment(kind, capfd):
    with cs.start(provider(kind), nodes=2, warm=False, setup="export FROM_SETUP=yes") as s:
        s.run(FOREVER)
        assert s.shell("node-1", ["sh", "-c", "echo $FROM_SETUP $(uname -n) $(pwd); exit 3"]) == 3
        assert capfd.readouterr().out == f"yes {host_of(s, 'node-1')} {Path.cwd()}\n"
        with pytest.raises(cs.BadInput, match="'node-7' is not a ready node"):
            s.shell("node-7")


@pytest.mark.parametrize("kind", ["local", "ssh", "slurm"])
def test_elastic_training_ends_with_the_plain_weights_through_crashes_and_cuts(kind):
    with cs.start(provider(kind), nodes=3) as s:
        job = s.run(train)
        train_on(job)
        if kind == "local":
            hit_node(s, "node-0")
        else:
            crashed = host_of(s, "node-0")
            bed("crash", crashed)
        until(lambda: messages(s, "node_lost"))
        ranks_when(s, 3, attempt=3)
        train_on(job)
        if kind != "local":
            bed("boot", crashed)
            bed("cut", cut := host_of(s, "node-1"))
            until(lambda: len(messages(s, "node_lost")) == 2)
            train_on(job)
            bed("heal", cut)
            until(lambda: "clustersession" not in bed("ps", cut))
        train_on(job)
        finish_with_the_plain_weights(job)
        assert messages(s, "rank_failed") == []
        history = job.history()
        assert history[history["rank"] == 0].attempt.is_monotonic_increasing


@pytest.mark.slow
def test_elastic_training_does_the_same_on_instances_that_are_terminated_or_cut_off(cloud):
    with cs.start(provider("ec2"), nodes=3) as s:
        job = s.run(train)
        train_on(job)
        cloud.terminate(host_of(s, "node-0"))
        until(lambda: messages(s, "node_lost"))
        ranks_when(s, 3, attempt=3)
        train_on(job)
        bed("cut", cloud.hosts[cut := host_of(s, "node-1")])
        until(lambda: cut not in cloud.running())
        train_on(job)
        finish_with_the_plain_weights(job)
        assert len(messages(s, "node_lost")) == 2
        assert messages(s, "rank_failed") == messages(s, "release_failed") == []


@pytest.mark.parametrize("kind", ["ssh", "slurm"])
def test_a_torchrun_script_finds_its_peers_on_a_network_that_works(kind):
    script = write(
        "train.py",
        """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        print(total.item(), os.environ["GLOO_SOCKET_IFNAME"], "SLURM_NTASKS" in os.environ)
        """,
    )
    bed("cut", "n2", "eth0")
    with cs.start(provider(kind), nodes=2, python=sys.executable) as s:
        job = s.run(script)
        job.wait(PATIENCE)
        assert printed(job) == ["2.0 ib0 False"] * 2
        assert list(s.nodes().address) == ["10.78.0.11", "10.78.0.12"]
