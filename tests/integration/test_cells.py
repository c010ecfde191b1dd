"""`execute` and `push`: namespaces, errors, and changes of membership."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import clustersession as cs
from tests.integration.helpers import FOREVER, PATIENCE, controller_pid, hit_node, node_of, write
from tests.isolation import is_running, until

IMPORTS = """
import os, time, torch
import torch.distributed as dist
from pathlib import Path
from torch.nn.parallel import DistributedDataParallel as DDP

def total(n, group=None):
    x = torch.tensor(n)
    dist.all_reduce(x, group=group)
    return x.item()
"""
WRAP = """
torch.manual_seed(0)
ddp = DDP(torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1)).double())
sgd = torch.optim.SGD(ddp.parameters(), lr=0.1)
def backward():
    sgd.zero_grad()
    ddp(torch.full((1, 2), rank + 1.0).double()).sum().backward()
def weights():
    return torch.cat([p.flatten() for p in ddp.parameters()]).tolist()
for _ in range(3):
    backward(); sgd.step()
"""


@pytest.fixture
def s(trio):
    trio.execute(IMPORTS, setup=True)
    yield trio
    for job in trio.jobs():
        job.cancel(timeout=PATIENCE)
    trio.reset_cells()


def fails(session, code, **options):
    with pytest.raises(cs.CellFailed) as failure:
        session.execute(code, **options)
    return failure.value


def in_background(session, code):
    """Returns once every rank is in the cell."""
    marked = f"Path(f'in-{{rank}}').touch()\n{code}"
    future = ThreadPoolExecutor(1).submit(session.execute, marked)
    until(lambda: len(list(Path().glob("in-*"))) == 3 or future.done())
    return future


def test_namespaces_last_and_the_group_is_ready(s):
    assert s.execute("x = rank * 10") == [None] * 3
    assert s.execute("x, world_size, str(device), total(x)") == [
        (x, 3, "cpu", 30) for x in (0, 10, 20)
    ]
    assert s.execute("x += 1; x", ranks=[2, 0]) == [1, 21]
    assert s.execute("    y = x\n    y") == [1, 10, 21]
    assert s.execute("import asyncio\nawait asyncio.sleep(0, x)") == [1, 10, 21]
    assert list(s.ranks().pid) == s.execute("os.getpid()")


def test_cells_run_in_the_callers_folder_and_see_new_modules(s, tmp_path):
    assert s.execute("os.getcwd()") == [str(tmp_path)] * 3
    write("helper.py", "answer = 42")
    assert s.execute("import helper; helper.answer") == [42] * 3


def test_equal_output_is_shown_once_and_is_in_the_logs(s, capsys):
    s.execute("print('same'); print('parity', rank % 2); print('last', end='')")
    assert capsys.readouterr().out == "[0-2] same\n[0,2] parity 0\n[1] parity 1\n[0-2] last\n"
    assert sorted(s.logs(grep="parity")["rank"]) == [0, 1, 2]


def test_a_flood_on_stderr_arrives_whole(s, capsys):
    s.execute("for i in range(4000): os.write(2, b'%099d\\n' % i)", ranks=1)
    assert capsys.readouterr().err.splitlines()[-4000:] == [f"[1] {i:099}" for i in range(4000)]


@pytest.mark.parametrize(
    "wait", ["total(1)", "total(1, pair)", "dist.recv(torch.zeros(1), 1)", "time.sleep(600)"]
)
def test_an_error_frees_the_others_and_leaves_no_stale_pairing(s, wait):
    s.execute("pair = dist.new_group([0, 1])")
    failure = fails(s, f"kept = rank\nif rank == 1:\n    raise KeyError('boom')\n{wait}")
    assert failure.rank == 1
    assert list(failure.errors) == [1]
    assert "line 3, in <module>\n    raise KeyError('boom')" in str(failure)
    assert "clustersession" not in str(failure)
    assert s.execute("kept, total(100)") == [(rank, 300) for rank in range(3)]


def test_a_syntax_error_and_an_exit_are_errors_of_the_cell(s):
    assert "SyntaxError" in str(fails(s, "def ("))
    assert "SystemExit: 3" in str(fails(s, "kept = 1; raise SystemExit(3)"))
    assert "remove init_process_group" in str(fails(s, "dist.init_process_group('gloo')"))
    assert "cannot be sent back" in str(fails(s, "(i for i in [])"))
    assert s.execute("kept") == [1] * 3


def test_an_old_subgroup_never_pairs_again(s):
    s.execute("pair = dist.new_group([0, 1])")
    late = "while len(list(Path().glob('in-*'))) < 2: pass"
    begin = "dist.all_reduce(torch.tensor(1), group=pair, async_op=True)"
    fails(s, f"if rank: Path(f'in-{{rank}}').touch()\nelse:\n {late}\n {begin}\n 1 / 0")
    assert "make it again" in str(fails(s, "total(100, pair)", ranks=[0, 1]))


def test_sends_and_receives_are_no_collectives(s):
    s.execute("pair = dist.new_group([0, 1])")
    passing = "[dist.send, dist.recv][rank](torch.zeros(1), 1 - rank); time.sleep(1.5)"
    s.execute(f"dist.monitored_barrier()\nif rank < 2: {passing}")
    assert s.execute("total(1, pair)", ranks=[0, 1]) == [2, 2]


@pytest.mark.parametrize("group", ["None", "pair"])
def test_a_collective_that_the_others_never_call_fails_the_cell(s, group):
    s.execute("pair = dist.new_group([0, 1])")
    failure = fails(s, f"total(1, {group})", ranks=[0])
    assert "finished the cell without calling" in failure.errors[0]
    assert s.execute("total(100)") == [300] * 3


@pytest.mark.parametrize(
    "leftover",
    [
        "if rank == 0: dist.all_reduce(torch.tensor(1), async_op=True)",
        "if rank == 0: sending = dist.isend(torch.tensor(1), 1)",
        "dist.destroy_process_group()",
    ],
)
def test_a_cell_that_ends_out_of_step_does_not_spoil_the_next(s, leftover, capsys):
    s.execute(leftover)
    assert "The next cell gets a new one" in capsys.readouterr().err
    assert s.execute("total(100)") == [300] * 3


def test_an_interrupt_reaches_every_rank(s):
    def interrupt():
        until(lambda: len(list(Path().glob("in-*"))) == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        s.execute("kept = 7; Path(f'in-{rank}').touch()\nwhile rank == 1: pass\ntotal(1)")
    signal.signal(signal.SIGUSR1, before)
    assert s.execute("kept, total(100)") == [(7, 300)] * 3


def test_a_ddp_wrapper_goes_on_after_an_error_and_a_kill(s):
    s.execute(WRAP)
    [expected, *_] = s.execute("backward(); sgd.step(); backward(); sgd.step(); weights()")
    s.execute(WRAP)
    fails(s, "assert rank != 1\nbackward()")
    assert s.execute("backward(); sgd.step(); backward(); sgd.step(); weights()") == [expected] * 3
    s.kill(node_of(s, 0))
    first, second = s.execute("backward(); sgd.step(); weights()")
    assert first == second != expected


def test_a_backward_pass_over_an_older_group_warns(s, capsys):
    s.execute(WRAP + "loss = ddp(torch.ones(2).double()).sum()")
    fails(s, "typo")
    s.execute("import copy; copy.deepcopy(ddp.module); loss.backward()")
    assert "not averaged" in capsys.readouterr().err


def test_a_ddp_wrapper_that_cannot_go_on_says_what_to_do(s):
    s.execute(WRAP)
    fails(s, "backward(); dist.barrier()\nassert rank != 1\nsgd.step()")
    assert "weights differ" in str(fails(s, "backward()"))
    s.execute("ddp = DDP(ddp.module); backward()")
    s.execute("from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import *")
    s.execute(
        "ddp = DDP(torch.nn.Linear(2, 1).double()); ddp.register_comm_hook(None, allreduce_hook)"
    )
    fails(s, "1 / 0")
    assert "Wrap it again" in str(fails(s, "backward()"))


def test_survivors_keep_their_variables_and_new_ranks_replay(s, capsys):
    s.push(base=1)
    s.execute("derived = base + 1; print('setting up')", setup=True)
    s.push(base=5)
    fails(s, "broken = 1; 1 / 0", setup=True)
    s.execute("own = rank")
    look = "base, derived, globals().get('own'), 'broken' in globals(), total(1)"
    s.kill(node_of(s, 0))
    assert s.execute(look) == [(5, 2, 1, True, 2), (5, 2, 2, True, 2)]
    assert "Cells now run on 2 ranks, where they ran on 3" in (notices := capsys.readouterr().err)
    assert "What was ranks 1-2 is now ranks 0-1" in notices
    s.scale(3, wait=False)
    s.restart(node_of(s, 0), wait=False)
    assert s.execute(look) == [(5, 2, 2, True, 3), *[(5, 2, None, False, 3)] * 2]
    printed = capsys.readouterr()
    assert "New: ranks 1-2" in printed.err
    assert printed.out == ""


@pytest.mark.slow
def test_new_ranks_replay_with_the_size_that_is_wanted(s):
    s.execute("shard = list(range(6))[rank::world_size]", setup=True)
    s.scale(0)
    s.scale(2)
    assert s.execute("shard") == [[0, 2, 4], [1, 3, 5]]


def test_a_lost_rank_fails_the_cell_and_the_next_waits_for_its_replacement(s):
    node = node_of(s, 1)
    running = in_background(s, "kept = 1\nif rank == 1: time.sleep(600)\ntotal(1)")
    hit_node(s, node)
    failure = running.exception(PATIENCE)
    assert list(failure.errors) == [1]
    assert node in str(failure) or "SIGKILL" in str(failure)
    assert s.execute("'kept' in globals(), total(1)") == [(True, 3), (True, 3), (False, 3)]


def test_a_crash_is_blamed_on_its_rank(s):
    failure = fails(s, "if rank == 2: os.kill(os.getpid(), 11)\ntotal(1)")
    assert list(failure.errors) == [2]
    assert "SIGSEGV" in str(failure)
    assert s.execute("total(1)") == [3] * 3


def test_a_replay_that_fails_is_reported_once(s):
    write("data.txt", "x")
    s.execute("text = open('data.txt').read()", setup=True)
    Path("data.txt").unlink()
    os.kill(pid := s.execute("os.getpid()")[2], signal.SIGKILL)
    until(lambda: pid not in list(s.ranks().pid))
    failure = fails(s, "ran = True")
    assert failure.rank == 2
    assert "could not replay cell" in str(failure)
    assert "FileNotFoundError" in str(failure)
    assert s.execute("'ran' in globals()") == [False] * 3


def test_a_replay_that_kills_its_rank_is_not_tried_for_ever(s):
    s.execute("if Path('deadly').exists(): os.abort()", setup=True)
    Path("deadly").touch()
    fails(s, "if rank == 2: os.abort()")
    with pytest.raises(cs.ClusterError, match=r"keep dying.*SIGABRT"):
        s.execute("1")
    Path("deadly").unlink()
    assert s.execute("total(1)") == [3] * 3


@pytest.mark.parametrize("talk", ["total(1)", "dist.barrier()", "DDP(torch.nn.Linear(1, 1))"])
def test_a_setup_cell_may_not_communicate(s, talk):
    assert s.execute("dist.get_rank(), dist.get_world_size()", setup=True)[1] == (1, 3)
    assert "may not communicate" in str(fails(s, talk, setup=True))
    assert s.execute("total(1)") == [3] * 3


@pytest.mark.slow
def test_a_large_tensor_goes_there_and_back(s, home):
    big = torch.arange(20_000_000, dtype=torch.int32)  # more than twice what an agent buffers
    s.push(big=big)
    assert s.execute("big[-1].item()") == [19_999_999] * 3
    [back] = s.execute("big + rank", ranks=2)
    assert torch.equal(back, big + 2)
    s.push(big=None)
    assert sum(path.stat().st_size for path in home.rglob("parcels/*")) < 1 << 20


def test_bad_input_changes_nothing(s):
    with pytest.raises(cs.BadInput, match="There is no rank 3"):
        s.execute("ran = 1", ranks=[0, 3])
    with pytest.raises(cs.BadInput, match="`lock`"):
        s.push(ran=1, lock=threading.Lock())
    with pytest.raises(cs.BadInput, match="as a string"):
        s.execute(print)
    assert s.execute("'ran' in globals()") == [False] * 3


def test_a_cell_is_refused_during_a_job_and_the_variables_outlast_it(s):
    s.execute("kept = rank")
    job = s.run(FOREVER)
    with pytest.raises(cs.BadInput, match=rf"Job {job.id} \(sleep\)"):
        s.execute("kept")
    job.cancel()
    assert s.execute("kept") == [0, 1, 2]


def test_shrinking_waits_for_the_running_cell(s):
    running = in_background(s, "while not Path('go').exists(): time.sleep(0.01)\ntotal(1)")
    s.scale(2, wait=False)
    assert "draining" in list(s.nodes().state)
    Path("go").touch()
    assert running.result(PATIENCE) == [3] * 3
    assert s.execute("total(1)") == [2] * 2


def test_a_cell_outlasts_the_controller_and_runs_once(s):
    s.execute("runs = 0")
    running = in_background(s, "runs += 1\nwhile not Path('go').exists(): time.sleep(0.01)\nruns")
    os.kill(controller := controller_pid(s), signal.SIGKILL)
    until(lambda: not is_running(controller))
    Path("go").touch()
    assert running.result(PATIENCE) == [1] * 3
    s.restart(node_of(s, 2))
    assert s.execute("total(1)") == [3] * 3


@pytest.mark.slow
def test_a_running_cell_is_not_idleness_and_fewer_nodes_are_not_used_silently():
    options = {"nodes": 2, "auto_replace": False, "idle_timeout": 5, "warm": False}
    with cs.start(cs.Local(gpus=0), **options) as session:
        began = time.time()
        session.execute(f"import time; time.sleep(max(0, {began} + 6 - time.time()))")
        hit_node(session, "node-1")
        until(lambda: len(session.nodes()) == 1)
        with pytest.raises(cs.BadInput, match="Only 1 of 2 nodes"):
            session.execute("1")
        until(lambda: session.state == "stopped")
