"""Hangs in NCCL, where every rank looks busy and only the flight recorder tells them apart."""

import json
import os
import subprocess
import sys
from dataclasses import replace

from clustersession.model.frames import Collective, Frame, GroupProgress
from clustersession.model.stacks import Stack
from clustersession.rank.flight_recorder import summarize
from tests.unit.test_watches import first_alarm

REDUCE, SMALLER = ("all_reduce", "float[100]"), ("all_reduce", "float[50]")
BROADCAST = ("broadcast", "float[100]")
EVERYONE = (0, 1, 2)
# Gloo's recorder has the same format as NCCL's. Rank 0 runs a collective that rank 1 never joins.
RECORD = """
import os, torch, torch.distributed as dist
ended, running = os.pipe()
rank = 0 if os.fork() else 1
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
dist.all_reduce(torch.ones(3))
if rank == 1:
    os.close(running)
    os.read(ended, 1)
    os._exit(0)
dist.broadcast(torch.ones(2, 5).double(), 1, async_op=True)
dump = torch._C._distributed_c10d._dump_fr_trace_json
while b'"retired":true' not in dump():
    pass
print(dump().decode(), flush=True)
os._exit(0)
"""


def progress(calls, completed, name="0"):
    nearby = tuple(Collective(number, *call) for number, call in enumerate(calls, start=1))
    return GroupProgress(name, len(calls), completed, nearby)


def rank(number, *groups):
    """All are at the same line, as ranks that wait for their GPUs often are."""
    frames = (Frame("/w/train.py", 7, "main"),)
    return Stack(number, "", frames, 5, node=f"node-{number}", nccl_groups=groups)


def alarm(*stacks):
    return first_alarm(lambda _: stacks, busy=EVERYONE)


def test_the_rank_that_has_not_arrived_is_named():
    waiting, absent = progress([REDUCE] * 3, 2), progress([REDUCE] * 2, 2)
    stacks = [rank(0, waiting), rank(1, absent), rank(2, waiting)]
    _, hang = alarm(*stacks)
    assert (hang.rank, hang.node) == (1, "node-1")
    assert "rank 1 has not reached collective 3, all_reduce of float[100]" in hang.summary
    assert alarm(*(replace(stack, nccl_groups=()) for stack in stacks)) is None


def test_the_collective_that_differs_is_named_even_if_its_rank_has_gone_on():
    usual = progress([REDUCE] * 2, 1)
    _, hang = alarm(rank(0, usual), rank(1, usual), rank(2, progress([REDUCE, BROADCAST], 2)))
    assert hang.rank == 2
    assert "collective 2 is all_reduce of float[100] on ranks 0" in hang.summary
    assert "but broadcast of float[100] on rank 2" in hang.summary
    second, hang = alarm(rank(0, progress([REDUCE, SMALLER], 1)), rank(1, usual), rank(2, usual))
    assert (second, hang.rank, "float[50] on rank 0" in hang.summary) == (15, 0, True)


def test_a_rank_that_waits_in_another_group_is_not_blamed():
    _, hang = alarm(
        rank(0, progress([REDUCE] * 2, 1, "1")),
        rank(1, progress([REDUCE], 1, "1"), progress([REDUCE] * 2, 1, "2")),
        rank(2, progress([REDUCE], 1, "2")),
    )
    assert (hang.rank, "of process group 2" in hang.summary) == (2, True)


def test_a_gpu_that_works_through_its_queue_is_not_hung():
    def stacks(now):
        return [rank(number, progress([REDUCE] * 601, now)) for number in EVERYONE]

    assert first_alarm(stacks, busy=EVERYONE) is None


def test_torchs_own_trace_is_understood(tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "2000"}
    trace = subprocess.check_output([sys.executable, "-c", RECORD], cwd=tmp_path, env=env)
    [group] = summarize(json.loads(trace.splitlines()[-1]))  # gloo may print before it
    assert (group.name, group.enqueued, group.completed) == ("0", 2, 1)
    assert (group.pending.kind, group.pending.inputs) == ("broadcast", "double[2, 5]")
