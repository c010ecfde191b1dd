"""Runs the job's script, module or function as `python` itself would."""

import builtins
import importlib
import multiprocessing
import os
import pickle
import runpy
import signal
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from clustersession.host.libraries import import_cloudpickle
from clustersession.model.debug import log_and_ignore
from clustersession.model.specs import Code, Source
from clustersession.protocol import frames, rank
from clustersession.rank import (
    breakpoints,
    channel,
    facts,
    frameworks,
    inspection,
    pinned_imports,
    preemption,
    profiling,
    shared_tensors,
    working_copy,
)

_TRACEBACK_CHARACTERS = 32_000


def run() -> None:
    folder, pid = os.environ[rank.FOLDER_VARIABLE], os.getpid()
    # A killed rank cannot remove the sockets of its DataLoader, but the agent can from here.
    process: Any = multiprocessing.current_process()
    process._config["tempdir"] = folder
    shared_tensors.keep_sockets_reachable(folder)
    inspection.open_up(folder)
    profiling.listen(folder)
    facts.install()
    try:
        with open(f"{folder}/{rank.LAUNCH}", "rb") as file:
            launch: rank.Launch = frames.read(rank.Launch, file)
        if launch.signal != "SIGTERM":
            preemption.outlive_notice()
        facts.tell_at_exit(None, has_result=_execute(launch))
    except SystemExit as ending:
        working_copy.record_exit(ending)
        facts.tell_at_exit(ending.__context__)
        if "mpi4py.MPI" in sys.modules:  # or a rank that fails waits for ever in MPI_Finalize
            importlib.import_module("mpi4py.run").set_abort_status(ending)
        raise
    except BaseException as error:
        # A DataLoader's handler would raise again, over this report, for each worker that ends.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        error = error.with_traceback(_without_our_frames(error.__traceback__))
        # Told before any clean-up, which can block for ever.
        if os.getpid() == pid:
            working_copy.record_cut_short(error)
            text = "".join(traceback.format_exception(error))[-_TRACEBACK_CHARACTERS:]
            with log_and_ignore(OSError):
                channel.tell(rank.Raised(text, facts.of_uncaught(error)))
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def _execute(launch: rank.Launch) -> bool:
    """Returns whether the program has returned a result."""
    program, code, pickle_at = launch.program, Code(), 0
    if launch.code_path:
        with open(launch.code_path, "rb") as file:
            code, pickle_at = frames.read(Code, file), file.tell()
    if not os.path.isdir(program.folder):
        sys.exit(
            f"This node has no folder {program.folder} to run in; check the session's workdir."
        )
    os.chdir(program.folder)
    working_copy.enter(program.folder)
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["clustersession.rank.__main__"] = sys.modules["__main__"]  # keeps it alive
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    target = program.locate(program.target) if program.kind == "script" else program.target
    sources = {name: Source(program.locate(s.path), s.text) for name, s in code.sources.items()}
    sys.argv = [target, *program.args]
    pinned_imports.freeze_imports(sources)
    facts.remember_sources(sources.values(), program.folder)
    frameworks.watch_imports()
    if program.has_breakpoint:
        breakpoints.prepare()
    if program.kind == "script":
        sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
        vars(main).update(__file__=target, __cached__=None)
        script = sources.get("__main__") or Source(target, Path(target).read_bytes())
        exec(pinned_imports.compiled(script), vars(main))
    elif program.kind == "module":
        sys.path.insert(0, program.folder)
        runpy.run_module(program.target, run_name="__main__", alter_sys=True)
    else:
        sys.argv = [program.target]
        own = (*map(program.locate, code.path), program.folder)
        sys.path[:0] = [path for path in own if path not in sys.path]
        return _call(launch, code, pickle_at)
    return False


def _call(launch: rank.Launch, code: Code, pickle_at: int) -> bool:
    assert launch.code_path is not None
    assert code.python_version is not None
    if code.python_version != sys.version_info[:2]:
        theirs, ours = ("{}.{}".format(*v[:2]) for v in (code.python_version, sys.version_info))
        sys.exit(
            f"The function comes from Python {theirs}, and cannot run under {ours} "
            f"({sys.executable}). Use the same version on both sides, or run a script."
        )
    import_cloudpickle()
    for path, text in code.listings.items():
        pinned_imports.list_in_tracebacks(path, text)
    with open(launch.code_path, "rb") as file:
        file.seek(pickle_at)
        function, args = pickle.load(file)
    result = function(*args, *launch.program.args)
    if result is not None:
        channel.deliver(launch.result_blob, result)
    return result is not None


def _without_our_frames(frame: types.TracebackType | None) -> types.TracebackType | None:
    ours = (__name__, pinned_imports.__name__, "runpy")
    while frame and frame.tb_frame.f_globals.get("__name__") in ours:
        frame = frame.tb_next
    return frame
