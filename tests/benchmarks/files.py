"""Results coming home from a node that shares no folder, beside rsync over the same SSH server."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import clustersession as cs
from tests.benchmarks.local import say, verdict
from tests.cluster.bed import PRIVATE, output
from tests.integration.helpers import controller_pid, peak_memory

_ROUNDS = 2
_HOST, _MADE = "n1", PRIVATE / "made"
_RSYNC = ("rsync", "--archive", "--rsh=ssh")  # the first ssh on the PATH, which knows the test bed
_MAKE = f"""
import os
block = os.urandom(1 << 20)
for number in range(10_000):
    os.makedirs(f"{_MADE}/small/{{number // 100}}", exist_ok=True)
    with open(f"{_MADE}/small/{{number // 100}}/{{number}}", "wb") as file:
        file.write(block[number : number + 2000])
os.mkdir("{_MADE}/large")
with open("{_MADE}/large/model", "wb") as file:
    for _ in range(2000):
        file.write(block[:1_000_000])
"""


def results():
    """Each job only moves finished files into its folder, so that its time is that of the fetch."""
    with tempfile.TemporaryDirectory(dir=PRIVATE) as folder:
        options = {"workdir": folder, "warm": False, "env": {"CLUSTERSESSION_TMP": PRIVATE}}
        with cs.start(cs.SSH([_HOST]), **options) as s:
            s.run(["python3", "-c", _MAKE]).wait()
            empty = say("A job that does nothing, in an empty folder", _idle_jobs(s))
            before = peak_memory(controller_pid(s))
            large = _compare(s, Path(folder), "large", "One file of 2 GB")
            growth = (peak_memory(controller_pid(s)) - before) / 1e6
            verdict(f"the controller's peak memory grew by {growth:.0f} MB (flat)", growth < 100)
            small = _compare(s, Path(folder), "small", "10,000 files of 2 kB")
            ratio = (large[0] + small[0]) / (large[1] + small[1])
            verdict(f"together, {ratio:.2f} times rsync's time (at most 1.5)", ratio <= 1.5)
            s.run(["mv", _MADE / "small", "."]).wait()
            extra = say("The same job, in 10,000 unchanged files", _idle_jobs(s)) - empty
            verdict(f"{extra:.2f} s more, to stage and collect (under 0.3)", extra < 0.3)
    output("ssh", _HOST, f"rm -r {_MADE}")


def _compare(session, folder, name, title):
    ours, theirs = [], []
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory(dir=PRIVATE) as target:
            theirs.append(_timed(output, *_RSYNC, f"{_HOST}:{_MADE}/{name}", target))
            expected = _outline(Path(target))
        ours.append(_timed(lambda: session.run(["mv", _MADE / name, "."]).wait()))
        assert _outline(folder) == expected
        session.run(["mv", name, _MADE]).wait()
        shutil.rmtree(folder / name)
    times = say(f"{title}, from run until wait returns", ours), say(f"{title}, by rsync", theirs)
    print(f"          {times[0] / times[1]:.2f} times rsync's time")
    return times


def _idle_jobs(session):
    return [_timed(lambda: session.run(["true"]).wait()) for _ in range(7)]


def _timed(work, *arguments):
    began = time.monotonic()
    work(*arguments)
    return time.monotonic() - began


def _outline(folder):
    paths = (os.path.join(above, name) for above, _, names in os.walk(folder) for name in names)
    return {os.path.relpath(path, folder): os.path.getsize(path) for path in paths}


BENCHMARKS = (results,)
