"""Runs errands, here or at the far end of a link."""

import contextlib
import sys

from clustersession.errands import files
from clustersession.wire import errands, frames
from clustersession.wire.errands import Errand, Failure, Result, Shell, Tunnel


def perform(errand: Errand, reader: files.Reader) -> Result:
    try:
        match errand:
            case errands.Look():
                return files.look(errand)
            case errands.Survey():
                return files.survey(errand)
            case errands.Digest():
                return files.digest(errand)
            case errands.Read():
                return reader.read(errand)
            case errands.Write():
                return files.write(errand)
            case errands.Settle():
                return files.settle(errand)
            case errands.Examine():
                from clustersession.errands.examination import examine  # slow to import

                return examine(errand.agent_folder, errand.agent_pid)
    except OSError as error:
        return Failure(f"{error.filename2 or error.filename or 'a file'}: {error.strerror}")


def serve() -> None:
    reader = files.Reader()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while isinstance(errand := frames.read(Errand | Shell | Tunnel, sys.stdin.buffer), Errand):
            sys.stdout.buffer.write(frames.pack(perform(errand, reader)))
            sys.stdout.buffer.flush()
        if isinstance(errand, Tunnel):
            from clustersession.errands.tunnel import run_tunnel

            run_tunnel(errand)
        else:
            from clustersession.errands.shell import run_shell

            run_shell(errand)
