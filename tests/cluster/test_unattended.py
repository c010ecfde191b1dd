"""Runs that end while there is no controller, and copies that are damaged under their ranks."""

import os
import pickle
import sys
from pathlib import Path

import pytest

import clustersession as cs
from tests.cluster.bed import PRIVATE, bed, output, provider, queue
from tests.integration.helpers import PATIENCE, kill_controller, messages, printed, write
from tests.isolation import until

pytestmark = pytest.mark.usefixtures("unshared")
TEMP = PRIVATE / "unattended"
OPTIONS = {"warm": False, "env": {"CLUSTERSESSION_TMP": TEMP}}

# It stands in for the nodes' Python, and starts an agent whose hour lasts two seconds.
IMPATIENT = """\
    #!{python}
    import os, subprocess, sys
    sys.executable = "{python}"
    popen = subprocess.Popen
    def start_impatient(argv, **options):
        shorten = "import clustersession.agent.unattended as u; u.ABANDONED_SECONDS = 2; "
        run = "import runpy; runpy.run_module('clustersession.agent', run_name='__main__')"
        return popen([argv[0], "-S", "-c", shorten + run, argv[-1]], **options)
    subprocess.Popen = start_impatient
    code, sys.argv = sys.argv[2], ["-c", *sys.argv[3:]]
    exec(code)
"""


def on(host, script):
    return output("ssh", host, f"{script} || true").split()


def waiting_for(file):
    return f"echo began; until [ -e {file} ]; do sleep 0.1; done"


def test_a_run_that_ends_long_before_the_laptop_returns_is_not_run_again(tmp_path):
    python = write(tmp_path / "python", IMPATIENT.format(python=sys.executable))
    python.chmod(0o755)
    write(".env", "TOKEN=1")
    with cs.start(cs.SSH(["n1", "n2"]), nodes=2, python=str(python), **OPTIONS) as s:
        script = f"{waiting_for(tmp_path / 'go')}; echo weights >> model; echo ended"
        job = s.run(["sh", "-c", script], nodes=1)
        job.wait_for(log="began", timeout=PATIENCE)
        busy = s.nodes().set_index("node").host[s.ranks().node[0]]
        [idle] = {"n1", "n2"} - {busy}
        assert on(busy, f"find {TEMP} -name .env")
        kill_controller(s)
        (tmp_path / "go").touch()
        until(lambda: not on(busy, f"find {TEMP} -name .env"))
        until(lambda: not bed("ps", idle))
        job.wait(PATIENCE)
        assert (job.attempt, printed(job)) == (1, ["began", "ended"])
        assert Path("model").read_text() == "weights\n"
        again = s.run(["cat", ".env"], nodes=1)
        again.wait(PATIENCE)
        assert printed(again) == ["TOKEN=1"]


def end_the_allocation_and_empty_its_disk():
    [host] = queue("%N")
    output("scancel", *queue())
    until(lambda: not queue())
    on(host, f"rm -r {TEMP}")


def test_results_outlive_an_allocation_that_ends_without_a_controller(tmp_path):
    def train(go):
        import time

        print("began")
        while not os.path.exists(go):
            time.sleep(0.1)
        Path("model").write_text("weights")
        print("ended")
        return 42

    with cs.start(provider("slurm"), **OPTIONS) as s:
        saved = s._async._connection.folder.path / "unfetched"
        job = s.run(train, args=[str(tmp_path / "go")])
        job.wait_for(log="began", timeout=PATIENCE)
        kill_controller(s)
        (tmp_path / "go").touch()
        until(lambda: list(saved.glob("*/ending-1")))
        end_the_allocation_and_empty_its_disk()
        assert (job.wait(PATIENCE), job.attempt, printed(job)) == ([42], 1, ["began", "ended"])
        assert (Path("model").read_text(), messages(s, "output_stranded")) == ("weights", [])

        resuming = f"cat ck && exit; {waiting_for(tmp_path / 'save')}; echo 500 > ck; sleep 600"
        job = s.run(["sh", "-c", resuming])
        job.wait_for(log="began", timeout=PATIENCE)
        kill_controller(s)
        (tmp_path / "save").touch()
        until(lambda: list(saved.glob("*/*/files/ck")))
        end_the_allocation_and_empty_its_disk()
        job.wait(PATIENCE)
        assert (job.attempt, printed(job)[-1]) == (2, "500")
    assert not list(saved.iterdir())


CLEANED = """
    import os, sys, time
    print("began")
    while not (os.path.exists(sys.argv[1]) and os.path.exists("data") and os.path.exists("extra")):
        time.sleep(0.1)
    with open("model", "w") as file:
        file.write(open("data").read() + open("extra").read())
"""


def test_a_job_goes_on_when_its_copy_of_the_folder_is_removed(tmp_path):
    def clean(job, go):
        job.wait_for(log="began", timeout=PATIENCE)
        output("ssh", "n1", f"mv {TEMP} {TEMP}.old && rm -r {TEMP}.old")
        go.touch()
        job.wait(PATIENCE)
        return job.attempt

    write("data", "sent, ")
    with cs.start(cs.SSH(["n1"]), **OPTIONS) as s:
        s.upload(write(tmp_path / "extra", "uploaded"))
        go = tmp_path / "go"
        assert clean(s.run(write("train.py", CLEANED), args=[str(go)]), go) == 1
        assert Path("model").read_text() == "sent, uploaded"
        assert len(messages(s, "copy_restored")) == 1
        go.unlink()
        assert clean(s.run(["sh", "-c", f"{waiting_for(go)}; cat data extra > both"]), go) == 2
        assert Path("both").read_text() == "sent, uploaded"


RAISING = """
    import os, sys, time
    if os.environ["CLUSTERSESSION_ATTEMPT"] == "2":
        sys.exit(print("resumes at", open("ck").read()))
    log = open("metrics.csv", "a", buffering=1)
    log.write("step,loss\\n")
    with open("ck", "w") as file:
        file.write("100")
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.1)
    with open("ck", "w") as file:
        file.write("2")
        raise MemoryError
"""


def test_an_open_log_comes_home_and_a_save_that_raised_is_not_served(tmp_path):
    with cs.start(cs.SSH(["n1"]), **OPTIONS) as s:
        job = s.run(write("train.py", RAISING), args=[str(tmp_path / "go")], max_restarts=1)
        until(lambda: Path("ck").exists() and Path("metrics.csv").exists())
        assert Path("metrics.csv").read_text() == "step,loss\n"
        (tmp_path / "go").touch()
        job.wait(PATIENCE)
        assert printed(job) == ["resumes at 100"]
    assert Path("ck.unfinished-node-0").read_text() == "2"


KILLED = """
    import os, pickle, sys
    if os.environ["CLUSTERSESSION_ATTEMPT"] == "2":
        sys.exit(print("resumes at", pickle.load(open("ck", "rb"))))
    with open("ck", "wb", buffering=0) as file:
        file.write(pickle.dumps(200)[:-2])
        os.kill(os.getpid(), 9)
"""


def test_a_save_that_is_killed_in_its_first_moment_is_not_served():
    Path("ck").write_bytes(pickle.dumps(100))
    with cs.start(cs.SSH(["n1"]), **OPTIONS) as s:
        job = s.run(write("train.py", KILLED))
        job.wait(PATIENCE)
        assert printed(job) == ["resumes at 100"]


def test_a_store_that_an_argv_opens_listens_on_the_cluster_address_alone():
    script = """
        import os, subprocess, torch.distributed as dist, sitecustomize
        dist.init_process_group("gloo")
        argv = ["ss", "-Hlnt", f"sport = :{os.environ['MASTER_PORT']}"]
        print("{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ))
        print(*subprocess.check_output(argv, text=True).split()[3::5])
        print(sitecustomize.WHOSE)
    """
    write("site/sitecustomize.py", "WHOSE = 'the user'")
    with cs.start(cs.SSH(["n1"]), **OPTIONS) as s:
        argv = ["sh", "-c", f"python {write('train.py', script)}"]
        job = s.run(argv, env={"PYTHONPATH": "site"})
        job.wait(PATIENCE)
        place, found, whose = printed(job)
    assert (found, whose) == (place, "the user")
