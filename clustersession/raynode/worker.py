"""Ray runs this file for each of its workers, which gets the job's folder, variables and code."""

import os
import runpy
import sys
import time
from pathlib import Path


def move_in() -> None:
    from clustersession.host.folders import agents_environment
    from clustersession.model.specs import Code, Source
    from clustersession.wire import frames, rank
    from clustersession.worker import frozen, inspection

    home = Path(os.environ[rank.FOLDER_VARIABLE])
    while not (home / rank.TENANT).exists():
        time.sleep(0.05)
    inspection.open_up(str(home))
    launch: rank.Launch = frames.unpack(rank.Launch, (home / rank.TENANT).read_bytes())
    program, usual = launch.program, agents_environment(str(home.parent))
    # What a runtime environment of Ray's has chosen stays as it is.
    for name, value in program.env.items():
        if os.environ.get(name) == usual.get(name):
            os.environ[name] = value
    if home.samefile(".") and os.path.isdir(program.folder):
        os.chdir(program.folder)
        script = [os.path.dirname(program.locate(program.target))] * (program.kind == "script")
        listed = program.env.get("PYTHONPATH", "").split(os.pathsep)
        sys.path[:0] = [*script, program.folder, *map(os.path.abspath, filter(None, listed))]
        if launch.code_path:
            code: Code = frames.unpack(Code, Path(launch.code_path).read_bytes())
            sources = code.sources.items()
            frozen.freeze_imports({n: Source(program.locate(s.path), s.text) for n, s in sources})


def mark_rank_in_logs() -> None:
    """Ray Train tells a worker its rank by setting RANK."""
    put = os.putenv

    def put_and_mark(name: bytes, value: bytes) -> None:
        put(name, value)
        if name == b"RANK":
            for stream in (1, 2):
                os.write(stream, b":actor_name:train/%b\n" % value)

    os.putenv = put_and_mark  # type: ignore[assignment]


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])  # a runtime environment may replace PYTHONPATH
    ours = sys.path[0]
    move_in()
    sys.path.remove(ours)
    mark_rank_in_logs()
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__", alter_sys=True)
