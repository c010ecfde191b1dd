"""A script that logs with SummaryWriter, on a node that shares no folder."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import clustersession as cs
from tests.integration.helpers import PATIENCE, write
from tests.isolation import until

SCRIPT = """
    import itertools, time, torch
    from torch.utils.tensorboard import SummaryWriter

    train, validation = SummaryWriter("runs/train"), SummaryWriter("runs/val")
    for step in itertools.count():
        train.add_scalar("loss", torch.tensor(100.0 - step), step)
        validation.add_scalar("loss", step / 2, global_step=step)
        train.add_scalars("rates", {"head": 0.5}, step)
        time.sleep(0.2)
"""


@pytest.mark.usefixtures("unshared")
def test_scalars_are_charted_and_tensorboard_sees_its_files_grow():
    with cs.start(cs.SSH("n2"), nodes=1, warm=False) as s:
        job = s.run(write("train.py", SCRIPT))
        until(lambda: list(Path().glob("runs/train/*tfevents*")), PATIENCE)
        [file] = Path().glob("runs/train/*tfevents*")
        with file.open("rb") as held:  # as TensorBoard holds it
            held.read()
            until(held.read, PATIENCE)
        job.cancel(timeout=PATIENCE)
        history = job.history().groupby("step").last()
    assert list(history.loss[:3]) == [100, 99, 98]
    assert list(history["val/loss"][:3]) == [0, 0.5, 1]
    assert history["rates/head"][2] == 0.5
    assert [it.value for it in EventAccumulator("runs/train").Reload().Scalars("loss")[:2]] == [
        100,
        99,
    ]
    assert not list(Path().glob("runs/**/*.from-*"))
