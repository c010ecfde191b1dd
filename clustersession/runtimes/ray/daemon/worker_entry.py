"""Ray runs this file for each of its workers, which gets the job's folder, variables and code."""

import json
import os
import runpy
import sys
import time
from pathlib import Path
from typing import Any

_READ_AT_START = ("LD_", "MALLOC_", "GLIBC_", "PYTHON")


def enter_job() -> None:
    from clustersession.model.specs import Code, Source
    from clustersession.protocol import frames, rank
    from clustersession.rank import inspection, pinned_imports
    from clustersession.runtimes.ray.messages import BASELINE_FILE, JOB_LAUNCH

    home = Path(os.environ[rank.FOLDER_VARIABLE])
    while not (home / JOB_LAUNCH).exists():
        time.sleep(0.05)
    launch: rank.Launch = frames.unpack(rank.Launch, (home / JOB_LAUNCH).read_bytes())
    program, usual = launch.program, json.loads((home / BASELINE_FILE).read_text())
    # What a runtime environment of Ray's has chosen stays as it is.
    given = {n: v for n, v in program.env.items() if v != os.environ.get(n) == usual.get(n)}
    os.environ.update(given)
    if any(name.startswith(_READ_AT_START) for name in given):
        os.execv(sys.executable, sys.orig_argv)
    inspection.open_up(str(home))
    if home.samefile(".") and os.path.isdir(program.folder):
        os.chdir(program.folder)
        os.environ["PWD"] = program.folder
        is_script = program.kind == "script"
        script = [os.path.dirname(program.locate(program.target))] if is_script else []
        listed = program.env.get("PYTHONPATH", "").split(os.pathsep)
        sys.path[:0] = [*script, program.folder, *map(os.path.abspath, filter(None, listed))]
        if launch.code_path:
            with open(launch.code_path, "rb") as file:
                code: Code = frames.read(Code, file)
            sources = code.sources.items()
            pinned_imports.freeze_imports(
                {n: Source(program.locate(s.path), s.text) for n, s in sources}
            )


def mark_rank_in_logs() -> None:
    """Ray Train tells a worker its rank by setting RANK."""
    put = os.putenv

    def put_and_mark(name: bytes, value: bytes) -> None:
        put(name, value)
        if name == b"RANK":
            for stream in (1, 2):
                os.write(stream, b":actor_name:train/%b\n" % value)

    os.putenv = put_and_mark  # type: ignore[assignment]


def count_tasks() -> None:
    """Tasks count as progress. An actor's calls do not, since Train and Tune poll for ever."""
    from ray._private.worker import Worker

    from clustersession.rank import inspection

    begin = Worker.record_task_log_start

    def count_and_begin(worker: Any, *args: Any) -> None:
        inspection.tasks.begun += worker.actor_id.is_nil()
        begin(worker, *args)

    Worker.record_task_log_start = count_and_begin


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[4])  # a runtime environment may replace PYTHONPATH
    ours = sys.path[0]
    enter_job()
    sys.path.remove(ours)
    mark_rank_in_logs()
    count_tasks()
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__", alter_sys=True)
