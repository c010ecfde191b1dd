"""Cells on other hosts."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import clustersession as cs
from tests.cluster.bed import bed, host_of
from tests.integration.helpers import PATIENCE, write
from tests.isolation import until
from tests.notebooks import run_all


def test_the_tour():
    text, _ = run_all("3-ssh-and-slurm")
    assert "[0-1] ['n1', 'n2']" in text
    assert "[0-2] ['n1', 'n2', 'n3']" in text
    assert "[0-1] Slurm job " in text


@pytest.mark.usefixtures("unshared")
@pytest.mark.parametrize("login", [None, "n1"])
def test_modules_and_pushes_reach_nodes_that_share_nothing(login):
    noise = os.urandom(20 << 20)
    with cs.start(cs.SSH("n[2-4]", login=login), nodes=1) as s:
        s.execute("1")
        write("helper.py", "def first(data): return data[:4]")
        s.push(noise=noise)
        s.execute("import helper; head = helper.first(noise)", setup=True)
        s.scale(2)
        assert s.execute("head") == [noise[:4]] * 2
        assert s.execute("noise", ranks=1) == [noise]


def test_a_cut_fails_the_cell_and_frees_the_ranks_that_wait():
    total = "x = torch.tensor(1); torch.distributed.all_reduce(x); x.item()"
    with cs.start(cs.SSH("n[1-4]"), nodes=3) as s, ThreadPoolExecutor() as pool:
        s.execute("import time, torch", setup=True)
        running = pool.submit(s.execute, f"print('in'); time.sleep(600 * (rank == 1)); {total}")
        until(lambda: len(s.logs(grep="^in$")) == 3)
        bed("cut", host_of(s, "node-1"))
        assert running.exception(PATIENCE).errors == {1: "node-1 was lost."}
        assert s.execute(total) == [3] * 3
        bed("heal")


def test_cells_leave_a_network_that_fails():
    total = "x = torch.tensor(1); torch.distributed.all_reduce(x); x.item()"
    with cs.start(cs.SSH("n[1-2]"), nodes=2) as s:
        s.execute("import torch")
        bed("cut", "n1", "eth0")
        with contextlib.suppress(cs.CellFailed):  # unless the cut is noticed first
            s.execute(total)
        until(lambda: s.nodes().address.str.startswith("10.78.").all())
        assert s.execute(total) == [2, 2]
