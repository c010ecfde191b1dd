import os
import signal
from pathlib import Path

import pytest

import clustersession as cs
from tests.integration.helpers import PATIENCE, controller_pid, printed, write
from tests.isolation import until


def test_every_source_of_output_is_kept_once_and_labelled(light):
    script = write(
        "noise.py",
        r"""
        import ctypes, os, subprocess, sys
        print("python", os.environ["RANK"])
        print("error", file=sys.stderr)
        ctypes.CDLL(None).printf(b"from C\n")
        subprocess.run(["echo", "child"])
        os.write(1, b"caf\xc3\xa9 \xff\xfe\n")
        print("no newline", end="")
        """,
    )
    job = light.run(script)
    job.wait(PATIENCE)
    for rank in range(3):
        expected = [f"python {rank}", "from C", "child", r"café \xff\xfe", "no newline"]
        assert printed(job, rank=rank) == expected
    logs = light.logs(node="node-1", grep="^err")
    assert logs.loc[:, "job":"text"].values.tolist() == [[1, 1, "node-1", 1, "stderr", "error"]]
    assert list(job.logs(rank=2, grep="^(child|from|python)", tail=2).text) == ["from C", "child"]
    assert " ".join(job.logs(tail=0).columns) == "time job attempt node rank stream text role pid"


def test_a_progress_bar_is_one_updating_line(light):
    script = write(
        "bar.py",
        """
        import os, time
        from tqdm import tqdm
        for number in tqdm(range(100), mininterval=0, miniters=1):
            while number == 50 and not os.path.exists("go"):
                time.sleep(0.01)
        """,
    )
    job = light.run(script, nodes=1)
    job.wait_for(log="50/100", timeout=PATIENCE)
    assert len(job.logs()) == 1
    Path("go").touch()
    job.wait(PATIENCE)
    [line] = job.logs().text
    assert "100/100" in line


def test_an_absent_reader_never_blocks_a_rank(light):
    script = write(
        "flood.py",
        """
        import os, time
        print("ready")
        while not os.path.exists("go"):
            time.sleep(0.01)
        for number in range(200_000):
            print(f"{number:0100}")
        open("done", "w").close()
        """,
    )
    job = light.run(script, nodes=1)
    job.wait_for(log="ready", timeout=PATIENCE)
    controller = controller_pid(light)
    os.kill(controller, signal.SIGSTOP)
    try:
        Path("go").touch()
        until(Path("done").exists)
    finally:
        os.kill(controller, signal.SIGCONT)
    job.wait(PATIENCE)
    assert list(map(int, printed(job)[1:])) == list(range(200_000))
    assert job.attempt == 1


def test_a_killed_node_hands_in_its_last_words(light):
    job = light.run(["sh", "-c", "printf 'half a li'; touch said; sleep 600"], nodes=1)
    until(Path("said").exists)
    light.kill("node-0")
    assert printed(job, node="node-0") == ["half a li"]


def test_a_wait_raises_if_the_job_ends_first(light):
    job = light.run(["echo", "hello"])
    with pytest.raises(cs.ClusterError, match="finished without printing"):
        job.wait_for(log="goodbye", timeout=PATIENCE)
    with pytest.raises(cs.ClusterError, match="finished without reporting step 1"):
        job.wait_for(step=1)
    job.wait_for(log="hello", timeout=0)
