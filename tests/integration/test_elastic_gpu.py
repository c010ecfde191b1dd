"""The same protocol over NCCL. It needs one GPU, and two for a kill with a survivor."""

import os
import signal
from pathlib import Path

import pytest
import torch

import clustersession as cs
from clustersession import examples
from tests.integration.helpers import PATIENCE, train_on

GPT = Path(examples.__file__).with_name("gpt.py")
OPTIONS = ["--precision", "float64", "--lines", "3200", "--checkpoint"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_gpu_run_survives_the_loss_of_a_node(nodes):
    if torch.cuda.device_count() < nodes:
        pytest.skip(f"needs {nodes} GPU(s)")
    with cs.start(cs.Local(gpus=1), nodes=nodes) as session:
        session.run(GPT, args=[*OPTIONS, "calm", "--result", "calm.pt"]).wait(PATIENCE)
        job = session.run(GPT, args=[*OPTIONS, "disturbed", "--result", "disturbed.pt"])
        train_on(job, 10)
        if nodes == 1:
            session.restart("node-0")
        else:
            os.kill(session.ranks().pid[0], signal.SIGKILL)
        job.wait(PATIENCE)
        assert job.attempt > 1
        assert session.metrics().gpu_memory_bytes.max() > 0
    torch.testing.assert_close(torch.load("disturbed.pt"), torch.load("calm.pt"), atol=1e-7, rtol=0)
