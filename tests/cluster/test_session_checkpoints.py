"""The session's own checkpoint, and a script's own store, on other hosts."""

import os
from pathlib import Path

import pytest

from tests.cluster.bed import PRIVATE
from tests.cluster.test_files import start
from tests.integration.helpers import PATIENCE, messages, train_on
from tests.isolation import until
from tests.programs.training import train

pytestmark = pytest.mark.usefixtures("unshared")


def test_the_sessions_checkpoint_outlives_its_node_and_goes_with_its_job(monkeypatch):
    monkeypatch.setenv("CLUSTERSESSION_HOME", str(PRIVATE / "unshared-home"))
    with start(nodes=1, warm=True) as s:
        before, home = os.listdir(), s._async._connection.folder.path
        job = s.run(train, args=[10**6])
        train_on(job)
        job.pause()
        [steps] = job.eval("loop.steps_done")
        assert job.eval(f"__import__('os').path.exists('{home}')") == [False]
        s.scale(0)
        [file] = home.glob("checkpoints-*/job-1/*.pt")
        s.scale(1)
        assert until(lambda: messages(s, "resumed")) == [
            f"Job 1 resumed from its checkpoint of {steps} steps."
        ]
        job.cancel()
        until(lambda: not file.parent.exists())
        assert os.listdir() == before


@pytest.mark.slow
def test_frozen_weights_travel_with_the_checkpoint_that_leaves_them_out():
    def train_on_a_random_base():
        import torch

        from clustersession import elastic

        model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Linear(300, 1))
        model[0].requires_grad_(False)
        loop = elastic.Loop(model, torch.optim.SGD(model[1].parameters()), checkpoint="saved")
        for step in loop.steps(10**9):
            with step:
                step.update()

    with start(nodes=1) as s:
        job = s.run(train_on_a_random_base)
        train_on(job)
        job.pause()
        base = job.eval("model[0].weight.sum().item()")
        s.scale(0)
        assert sorted(file.suffix for file in Path("saved").iterdir()) == [".frozen", ".pt"]
        s.scale(1)
        assert job.eval("model[0].weight.sum().item()", PATIENCE) == base


def test_a_scripts_own_store_listens_on_the_cluster_address_alone():
    def listening():
        import subprocess

        import torch.distributed as dist

        dist.init_process_group("gloo")
        place = "{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ)
        argv = ["ss", "-Hlnt", f"sport = :{os.environ['MASTER_PORT']}"]
        return place, subprocess.check_output(argv, text=True).split()[3::5]

    with start(nodes=1) as s:
        [(place, found)] = s.run(listening).wait(PATIENCE)
    assert found == [place]
    assert not place.startswith("127.")
