"""A shell or a command for a person, on a terminal of our own, so that any link can carry it."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import sys
import termios
import threading

from clustersession.host.folders import agents_environment
from clustersession.model.debug import log_and_ignore
from clustersession.protocol import frames
from clustersession.protocol.operations import Exit, Shell, ShellInput, ShellOutput

_NOT_FOUND = 127


def run_shell(shell: Shell) -> None:
    if shell.size:
        keys, their_input = pty.openpty()
        screen, their_output = errors, their_errors = keys, their_input
        _resize(keys, shell.size)
    else:
        (their_input, keys), (screen, their_output) = os.pipe(), os.pipe()
        errors, their_errors = os.pipe()
    if not (found := os.path.isdir(shell.folder)):
        _send(ShellOutput(os.fsencode(f"This node has no {shell.folder} yet.\r\n"), is_error=True))
    env = {**agents_environment(shell.agent_folder), "TERM": shell.terminal}
    argv = shell.argv or [env.get("SHELL") or "sh"]
    try:
        child = subprocess.Popen(
            argv,
            stdin=their_input,
            stdout=their_output,
            stderr=their_errors,
            cwd=shell.folder if found else os.path.expanduser("~"),
            env=env,
            start_new_session=True,
            preexec_fn=_take_terminal if shell.size else None,  # noqa: PLW1509 - no thread yet
        )
    except OSError as error:
        _send(ShellOutput(os.fsencode(f"{argv[0]}: {error.strerror}\n"), is_error=True))
        _send(Exit(_NOT_FOUND))
        return
    for descriptor in {their_input, their_output, their_errors}:
        os.close(descriptor)
    threading.Thread(target=_type, args=(keys, child), daemon=True).start()
    _pass_output({errors: True, screen: False}, child)
    status = child.wait()
    _send(Exit(status if status >= 0 else 128 - status))
    os._exit(0)


def _pass_output(streams: dict[int, bool], child: "subprocess.Popen[bytes]") -> None:
    """A job in the background can hold them open after the shell has gone."""
    while streams and ((ready := select.select(streams, [], [], 0.2)[0]) or child.poll() is None):
        for stream in ready:
            data = b""
            with log_and_ignore(OSError):  # how a terminal says that its other side has closed
                data = os.read(stream, 65536)
            if data:
                _send(ShellOutput(data, is_error=streams[stream]))
            else:
                del streams[stream]


def _type(keys: int, child: "subprocess.Popen[bytes]") -> None:
    with log_and_ignore(EOFError):
        while True:
            typed: ShellInput = frames.read(ShellInput, sys.stdin.buffer)
            with log_and_ignore(OSError):
                _press(keys, typed)
    with log_and_ignore(ProcessLookupError):
        os.killpg(child.pid, signal.SIGHUP)
    os._exit(0)


def _press(keys: int, typed: ShellInput) -> None:
    data = typed.data
    if typed.size:
        _resize(keys, typed.size)
    elif not data:
        os.close(keys)
    while data:
        data = data[os.write(keys, data) :]


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _resize(terminal: int, size: tuple[int, int]) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HH4x", *size))


def _send(message: ShellOutput | Exit) -> None:
    sys.stdout.buffer.write(frames.pack(message))
    sys.stdout.buffer.flush()
