"""Large values on their way to the ranks and back."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import clustersession as cs
from tests.benchmarks.local import ROUNDS, say, verdict
from tests.benchmarks.scale import timed
from tests.integration.helpers import controller_pid, peak_memory

# Like a rank, it reads each copy into new memory, and keeps the last until then.
RECEIVER = """
import socket, sys
line = socket.socket(fileno=0)
while line.recv(1):
    data = bytearray(int(sys.argv[1]))
    line.recv_into(data, 0, socket.MSG_WAITALL)
    kept = data
    line.send(b".")
"""


def copy_to(lines, data):
    for line in lines:
        line.sendall(b".")
    for line in lines:
        line.sendall(data)
    for line in lines:
        line.recv(1)


def large_values():
    import torch

    tensor, lines = torch.rand(100_000_000), []
    with cs.start(cs.Local(gpus=0), nodes=3) as session, ExitStack() as receivers:
        for _ in range(3):
            ours, theirs = socket.socketpair()
            argv = [sys.executable, "-c", RECEIVER, str(tensor.nbytes)]
            with theirs:
                receivers.enter_context(subprocess.Popen(argv, stdin=theirs))
            lines.append(receivers.enter_context(ours))
        session.execute("pass")
        ways = (
            lambda: session.push(tensor=tensor),
            lambda: copy_to(lines, tensor.numpy()),
            lambda: copy_to(lines[:1], tensor.numpy()),
        )
        pushes, copies, single = zip(
            *([timed(way) for way in ways] for _ in range(ROUNDS)), strict=True
        )
        pull = timed(lambda: session.execute("tensor", ranks=0))
    ratio = say("400 MB, pushed to three ranks", pushes) / say("The same over sockets", copies)
    say("The same over one socket, to one process", single)
    say("400 MB, pulled from one rank", [pull])
    verdict(f"{ratio:.1f} times as long as the sockets (2)", ratio <= 2)


def large_argument():
    argument = bytes(300_000_000)
    with cs.start(cs.Local(gpus=0), nodes=3, warm=False) as session:
        seconds = timed(lambda: session.run(len, args=[argument]).wait())
        peak = peak_memory(controller_pid(session)) / 1e6
    say("A function with an argument of 300 MB, on three nodes", [seconds])
    verdict(f"the controller's peak memory is {peak:.0f} MB (100)", peak < 100)


BENCHMARKS = (large_values, large_argument)
