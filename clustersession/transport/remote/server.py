"""Runs operations, here or at the far end of a link."""

import sys

from clustersession.model.debug import log_and_ignore
from clustersession.protocol import frames, operations
from clustersession.protocol.operations import Failure, Operation, Result, Shell, Tunnel
from clustersession.transport.remote import files


def perform(operation: Operation, reader: files.Reader) -> Result:
    try:
        match operation:
            case operations.Look():
                return files.look(operation)
            case operations.Survey():
                return files.survey(operation)
            case operations.Digest():
                return files.digest(operation)
            case operations.Read():
                return reader.read(operation)
            case operations.Write():
                return files.write(operation)
            case operations.Settle():
                return files.settle(operation)
            case operations.Examine():
                from clustersession.transport.remote.checkup import examine  # slow to import

                return examine(operation.agent_folder, operation.agent_pid)
    except OSError as error:
        return Failure(f"{error.filename2 or error.filename or 'a file'}: {error.strerror}")


def serve() -> None:
    reader = files.Reader()
    with log_and_ignore(EOFError, BrokenPipeError):
        while isinstance(
            operation := frames.read(Operation | Shell | Tunnel, sys.stdin.buffer), Operation
        ):
            sys.stdout.buffer.write(frames.pack(perform(operation, reader)))
            sys.stdout.buffer.flush()
        if isinstance(operation, Tunnel):
            from clustersession.transport.remote.tunnel import run_tunnel

            run_tunnel(operation)
        else:
            from clustersession.transport.remote.shell import run_shell

            run_shell(operation)
