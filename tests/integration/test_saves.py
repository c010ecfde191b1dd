"""A planned change lets an ordinary script finish the save that it has begun."""

import pytest

import clustersession as cs
from tests.integration.helpers import PATIENCE, messages, printed, write
from tests.isolation import until

SAVING = """
    import os, sys, time
    import clustersession as cs
    if os.environ["CLUSTERSESSION_ATTEMPT"] != "1":
        print("found", sum(os.path.getsize(entry) for entry in os.scandir("step-1")), flush=True)
    elif os.environ["RANK"] == "0":
        log = open("train.log", "w")
        os.mkdir("step-1")
        file = open("step-1/part-0", "wb", buffering=0)
        for part in range(6):
            if sys.argv[1] == "many files":
                file = open(f"step-1/part-{part}", "wb", buffering=0)
            file.write(b"x")
            if sys.argv[1] == "many files":
                file.close()
            print("saving", flush=True)
            time.sleep(0.5)
        file.close()
        while True:
            print("step", file=log, flush=True)
            cs.report(1, loss=0.0)
            time.sleep(0.1)
    time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "change"), [("one file", "restart"), ("many files", "scale")])
def test_a_planned_change_says_its_cost_and_does_not_cut_a_save_short(kind, change, caplog):
    with cs.start(cs.Local(gpus=0), nodes=2, warm=False) as s:
        job = s.run(write("train.py", SAVING), args=[kind])
        job.wait_for(log="saving", timeout=PATIENCE)
        if change == "scale":
            s.scale(1, timeout=PATIENCE)
        else:
            s.restart("node-1", timeout=PATIENCE)
        assert set(until(lambda: printed(job, grep="found"))) == {"found 6"}
        assert messages(s, "restart_planned")[0] in caplog.text
        assert messages(s, "save_cut_short") == messages(s, "drain_forced") == []
