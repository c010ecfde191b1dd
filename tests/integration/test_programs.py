"""What runs under torchrun runs here, and a forked rank cannot be told from a fresh one."""

import ast
import os
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import numpy
import pytest

import clustersession as cs
from tests.integration.helpers import (
    PATIENCE,
    PROGRAMS,
    hit_node,
    kill_controller,
    node_of,
    printed,
    ranks_when,
    write,
)
from tests.isolation import until


def test_ranks_get_every_variable_that_torchrun_gives(trio):
    script = write("env.py", "import os; print(dict(os.environ))")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", script]
    theirs = ast.literal_eval(subprocess.check_output(torchrun, text=True))
    job = trio.run(script, nodes=2, ranks_per_node=2)
    assert job.wait(PATIENCE) == [None] * 4
    ours = [ast.literal_eval(printed(job, rank=rank)[0]) for rank in range(4)]
    prefixes = ("RANK", "WORLD", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCH", "OMP_")
    torchruns_own = {"TORCHELASTIC_SIGNALS_TO_HANDLE", "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"}
    assert {name for name in theirs if name.startswith(prefixes)} - torchruns_own <= ours[0].keys()
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    assert ["".join(env[name] for name in names) for env in ours] == [
        "00042",
        "11042",
        "20142",
        "31142",
    ]
    assert {env["TORCHELASTIC_USE_AGENT_STORE"] for env in ours} == {"False"}


@pytest.mark.slow
def test_a_forked_rank_matches_a_fresh_one(trio):
    script = write(
        "sub/look.py",
        """
        import atexit, os, signal, sys, __main__
        import torch
        from torch.utils.data import DataLoader

        def double(batch):
            return [2 * item for item in batch]

        if __name__ == "__main__":
            atexit.register(print, "at exit")
            print(sys.argv, sys.path[0], os.getcwd(), __file__, __main__.double is double)
            print([signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)])
            print(torch.get_num_threads(), sys.stdout.seekable(), repr(sys.stdin.read()))
            for method in ("fork", "spawn"):
                options = {"num_workers": 1, "multiprocessing_context": method}
                print(list(DataLoader(range(4), 2, collate_fn=double, **options)))
        """,
    )
    outputs = []
    for warm in ("auto", False):
        job = trio.run(script, args=["a b", 1], nodes=1, warm=warm)
        assert ranks_when(trio, 1).warm[0] == (warm == "auto")
        job.wait(PATIENCE)
        outputs.append(printed(job))
    assert outputs[0] == outputs[1]
    here = script.absolute()
    assert outputs[0][0] == f"{[str(here), 'a b', '1']} {here.parent} {Path.cwd()} {here} True"
    assert outputs[0][-3:] == ["[[0, 2], [4, 6]]", "[[0, 2], [4, 6]]", "at exit"]


def test_forked_ranks_have_their_own_random_numbers(trio):
    def draw():
        import random

        import numpy as np
        import torch

        return random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()

    draws = [trio.run(draw, nodes=1, ranks_per_node=2).wait(PATIENCE) for _ in range(2)]
    assert len({number for job in draws for rank in job for number in rank}) == 12


def test_a_script_that_prepares_for_torch_gets_its_way(trio):
    script = write(
        "threads.py",
        """
        import os, sys
        os.environ["OMP_NUM_THREADS"] = "1"
        print("torch" in sys.modules)
        import torch
        print(torch.get_num_threads())
        """,
    )
    job = trio.run(script, nodes=1)
    job.wait(PATIENCE)
    assert printed(job) == ["False", "1"]


def test_a_file_named_like_a_loaded_module_is_still_the_one_imported(trio):
    write("sympy.py", "OURS = True")
    job = trio.run(write("shadow.py", "import sympy; print(sympy.OURS)"), nodes=1)
    job.wait(PATIENCE)
    assert printed(job) == ["True"]


def test_modules_and_any_argv_run(light):
    write("package/__init__.py", "")
    write("package/words.py", "GREETING = 'hello'")
    write(
        "package/__main__.py",
        "import sys; from .words import GREETING; print(GREETING, *sys.argv[1:])",
    )
    job = light.run("package", module=True, args=["$HOME", "it's"], nodes=1)
    job.wait(PATIENCE)
    assert printed(job) == ["hello $HOME it's"]
    job = light.run(["sh", "-c", 'echo "$RANK $COLOUR"'], env={"COLOUR": "red"})
    job.wait(PATIENCE)
    assert sorted(printed(job)) == ["0 red", "1 red", "2 red"]


def test_a_function_returns_each_ranks_result(trio):
    offset = 10

    def total(scale):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        value = torch.tensor(dist.get_rank() * scale)
        dist.all_reduce(value)
        rank = dist.get_rank()
        dist.destroy_process_group()
        return rank, value.item() + offset, bytes(rank * 5_000_000)

    results = trio.run(total, args=[2]).wait(PATIENCE)
    assert [result[:2] for result in results] == [(0, 16), (1, 16), (2, 16)]
    assert results[2][2] == bytes(10_000_000)


def test_a_function_from_main_runs_with_its_helpers(trio):
    write("helper.py", "def twice(x): return 2 * x")
    client = write(
        "client.py",
        """
        import os, clustersession as cs, helper
        class Box(list): pass
        def work(): return Box([helper.twice(int(os.environ["RANK"]))])
        results = cs.attach("warm").run(work).wait(120)
        print(results, type(results[0]) is Box)
        """,
    )
    assert subprocess.check_output([sys.executable, client], text=True) == "[[0], [2], [4]] True\n"


def test_a_large_argument_arrives_whole_also_through_a_new_controller(light):
    def digest(data, grid):
        return zlib.crc32(data), grid.flags.f_contiguous, grid.sum(axis=0).tolist()

    args = [os.urandom(60_000_000), numpy.asfortranarray(numpy.arange(10**6).reshape(-1, 2))]
    job = light.run(digest, args=args)
    kill_controller(light)
    assert set(map(str, job.wait(PATIENCE))) == {str(digest(*args))}
    assert list(light._async._connection.folder.path.glob("sending-*")) == []


def test_what_cannot_be_pickled_is_named(light):
    lock = threading.Lock()
    with pytest.raises(cs.BadInput, match="its variable `lock`"):
        light.run(lambda: not lock.locked())


def test_a_jobs_code_is_fixed_when_it_starts(light):
    write("version.py", "NUMBER = 1")
    one_write = "print(f'one {version.NUMBER}')"  # or half of the line could show first
    script = write("main.py", f"import time, version; {one_write}; time.sleep(600)")
    job = light.run(script)
    job.wait_for(log="one 1", timeout=PATIENCE)
    write("version.py", "NUMBER = 22")
    write("main.py", "import version; print('two', version.NUMBER)")
    light.scale(4)
    ranks_when(light, 4, attempt=2)
    assert until(lambda: printed(job, rank=3)) == ["one 1"]
    job.cancel()
    job = light.run(script, nodes=1)
    job.wait(PATIENCE)
    assert printed(job) == ["two 22"]


@pytest.mark.slow
def test_accelerate_and_lightning_see_the_right_ranks(trio):
    script = write(
        "frameworks.py",
        """
        import torch, lightning
        from accelerate import Accelerator

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch):
                print("lightning", self.global_rank, self.trainer.world_size)
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        lightning.Trainer(
            accelerator="cpu", strategy="ddp", num_nodes=2, devices=1, max_steps=1,
            logger=False, enable_progress_bar=False, enable_checkpointing=False,
        ).fit(Model(), torch.utils.data.DataLoader(torch.ones(4, 1)))
        accelerator = Accelerator(cpu=True)
        print("accelerate", accelerator.process_index, accelerator.num_processes)
        """,
    )
    job = trio.run(script, nodes=2)
    job.wait(PATIENCE)
    assert sorted(printed(job, grep="^(lightning|accelerate) ")) == [
        *("accelerate 0 2", "accelerate 1 2", "lightning 0 2", "lightning 1 2")
    ]


@pytest.mark.slow
def test_a_hugging_face_trainer_with_elastic_off_resumes_from_its_own_checkpoint(trio):
    job = trio.run(PROGRAMS / "trainer_script.py", nodes=2, resume_args=["--resume"], elastic=False)
    job.wait_for(log="step 12 on 0 of 2", timeout=PATIENCE)
    hit_node(trio, node_of(trio, 0))
    job.wait(2 * PATIENCE)
    lines = job.logs(rank=0, grep=r"step \d+ on 0 of 2")
    assert [int(text.split()[-5]) for text in lines[lines.attempt == 2].text] == list(range(11, 21))
