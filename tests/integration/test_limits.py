"""Input past a limit gets a sentence, and values of `env=` do not outlast their session."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import clustersession as cs
from tests.integration.helpers import PATIENCE, write


@pytest.fixture(scope="module")
def s(home):
    with cs.start(cs.Local(gpus=0), warm=False) as session:
        yield session


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.run("x" * 300 + ".py"), "Cannot read the script .*name too long"),
        (lambda s: s.logs(grep="a{99999999999}"), "is not a regular expression"),
        (lambda s: s.logs(grep="(" * 5000 + ")" * 5000), "is not a regular expression"),
        (lambda s: s.run(["true"], env={"BIG": "x" * 200_000}), "BIG.* 128 KiB"),
        (lambda s: s.run(["echo", "x" * 200_000]), "128 KiB"),
        (lambda _: cs.start(env={"BIG": "x" * 200_000}), "BIG.* 128 KiB"),
        (lambda _: cs.start(idle_timeout=0), "idle_timeout must be more than 0.*never"),
        (lambda s: s.run(len, args=[np.zeros(3 << 30, "uint8")]), "over the limit of 1 GiB"),
    ],
)
def test_it_is_refused_with_the_cause(s, call, message):
    with pytest.raises(cs.BadInput, match=message):
        call(s)


def test_reported_names_never_clash_with_the_tables_own(s):
    job = s.run(lambda: cs.report(1, time=2, reported_time=3, rank=4))
    job.wait(PATIENCE)
    [row] = job.history().to_dict("records")
    assert (row["reported_reported_time"], row["reported_time"], row["reported_rank"]) == (2, 3, 4)


def test_a_report_that_is_too_large_raises_in_the_rank(s):
    job = s.run(lambda: cs.report(1, **{f"value_{n}": n for n in range(100_000)}))
    with pytest.raises(cs.JobFailed, match="A report can take 1 MiB"):
        job.wait(PATIENCE)


def test_env_values_leave_the_disk_with_the_session_and_stay_hidden_in_its_report(home):
    script = write("say.py", "import os; print(os.environ['OF_SESSION'], 'and', os.environ['KEY'])")
    values = ("session-value-0123456789", "pw12")
    with cs.start(name="private", warm=False, env={"OF_SESSION": values[0]}) as session:
        for _ in range(3):
            session.run(script, env={"KEY": values[1], "PADDING": "x" * 9000}).wait(PATIENCE)
    stored = [p for p in home.glob("sessions/private/**/*") if p.is_file() and p.suffix != ".log"]
    assert len(stored) > 4
    assert [p.name for p in stored if any(v.encode() in p.read_bytes() for v in values)] == []
    report = ["report", "-s", "private", "-o", "r.html"]
    subprocess.run([sys.executable, "-m", "clustersession", *report], check=True)
    assert "[hidden] and [hidden]" in Path("r.html").read_text()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small disk")
@pytest.mark.parametrize("variable", ["CLUSTERSESSION_HOME", "CLUSTERSESSION_TMP"])
@pytest.mark.parametrize("free", [0, 40])
def test_up_on_a_full_disk_says_so(variable, free):
    with tempfile.TemporaryDirectory(dir="/tmp") as disk:
        fill = f"mount -t tmpfs -o size=128k tmpfs {disk}; fallocate -l {128 - free}k {disk}/full"
        up = f"{sys.executable} -m clustersession up --gpus 0 --name full --timeout 60"
        argv, env = ["unshare", "--mount", "sh", "-c", f"{fill}; {up}"], {variable: disk}
        done = subprocess.run(
            argv, env=os.environ | env, capture_output=True, text=True, check=False
        )
    assert done.returncode == 1
    assert "No space left on device" in done.stderr
    assert "Traceback" not in done.stderr
    assert "Errno" not in done.stderr


def test_escape_codes_in_a_users_text_never_reach_the_terminal(s):
    title = "\x1b]0;planted\x07\x9b2J"
    code = (
        f"import clustersession as cs; cs.report(1, **{{{title!r}: 1}}); raise OSError({title!r})"
    )
    with pytest.raises(cs.JobFailed) as failure:
        s.run(write(f"{title}.py", code)).wait(PATIENCE)
    shown = [str(failure.value), repr(s.job()), *s.events().message]
    for verb in ("ls", "status", "events", "why", "run \x1b]0;missing.py"):
        name, *words = verb.split()
        words = words if name == "ls" else ["-s", s.name, *words]
        argv = [sys.executable, "-m", "clustersession", name, *words]
        done = subprocess.run(argv, capture_output=True, text=True, check=False)
        shown.append(done.stdout + done.stderr)
    assert "\\x1b]0;planted" in shown[-4]
    assert [text for text in shown if re.search("[\x1b\x07\x9b]", text)] == []
