"""Imports torch once, and then forks ranks that cannot be told from fresh processes."""

import functools
import gc
import importlib
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

from clustersession.model.debug import log_and_ignore
from clustersession.model.errors import ClusterError
from clustersession.protocol import frames
from clustersession.protocol.rank import Fork, Forked, Warmed
from clustersession.rank.stores import wait_for_store

# Optimizers and DDP import the later ones on first use, which takes as long as torch itself.
_MODULES = ("torch", "torch.distributed", "torch._dynamo", "clustersession.rank.reporting")


def serve() -> None:
    """Serve the agent on standard input. Returns only in a new rank."""
    agent = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    started_with = dict(os.environ)
    gc.disable()  # collecting takes a sixth of the imports' time, and finds next to nothing
    _import_torch()
    modules = tuple(
        {name.partition(".")[0] for name in sys.modules} - {"__main__", "clustersession"}
    )
    installed = tuple(path for path in sys.path if path.endswith("-packages"))
    agent.sendall(frames.pack(Warmed(modules, installed)))
    gc.freeze()  # so that collections in the ranks leave the shared pages alone
    gc.enable()
    with agent, agent.makefile("rb") as requests:
        while True:
            _, streams, _, _ = socket.recv_fds(agent, 1, 2)
            if not streams:
                os._exit(0)
            request: Fork = frames.read(Fork, requests)
            pid = _fork_orphan()
            if pid == 0:
                break
            for stream in streams:
                os.close(stream)
            agent.sendall(frames.pack(Forked(pid)))
    _become_rank(request, streams, started_with)


def _import_torch() -> None:
    check = "PYTORCH_NVML_BASED_CUDA_CHECK"  # with it, `is_available()` leaves CUDA untouched
    chosen = os.environ.get(check)
    os.environ[check] = "1"
    for module in _MODULES:
        importlib.import_module(module)
    with log_and_ignore(ClusterError):  # this torch is too old for it, and plain scripts still run
        importlib.import_module("clustersession.elastic")
    del os.environ[check]
    if chosen is not None:
        os.environ[check] = chosen
    for descriptor in os.listdir("/proc/self/fd"):
        with log_and_ignore(OSError):
            if "nvidia-uvm" in os.readlink(f"/proc/self/fd/{descriptor}"):
                sys.exit("CUDA is initialised, so ranks must start cold")


def _fork_orphan() -> int:
    """Fork twice, so that the agent adopts the rank and sees how it ends. 0 in the rank."""
    source, sink = os.pipe()
    between = os.fork()
    if between == 0:
        if os.fork():
            os._exit(0)
        os.setsid()
        os.write(sink, b"%d" % os.getpid())
    os.close(sink)
    with open(source, "rb") as announcement:
        if between == 0:
            return 0
        pid = int(announcement.read())
    os.waitpid(between, 0)
    return pid


def _become_rank(request: Fork, streams: Sequence[int], started_with: dict[str, str]) -> None:
    import multiprocessing

    import torch

    for target, stream in enumerate(streams, start=1):
        os.dup2(stream, target)
        os.close(stream)
    # Only the differences, since importing torch sets variables too.
    os.environ.update({k: v for k, v in request.env.items() if started_with.get(k) != v})
    if request.env["OMP_NUM_THREADS"] != started_with["OMP_NUM_THREADS"]:
        torch.set_num_threads(int(request.env["OMP_NUM_THREADS"]))
    torch.default_generator.seed()  # `random` reseeds itself after a fork
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    multiprocessing.current_process().authkey = os.urandom(32)
    _hurry_rendezvous()


def _hurry_rendezvous() -> None:
    """A rank that gets to the store before rank 0 has opened it backs off for up to a second,
    which is longer than all the rest of its start. Let it wait for the port instead.
    """
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous")
    create = getattr(rendezvous, "_create_c10d_store", None)
    if create is None:
        return

    @functools.wraps(create)
    def create_when_open(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        if rank != 0:
            wait_for_store(hostname, port, seconds=10)
        return create(hostname, port, rank, *args, **kwargs)

    rendezvous._create_c10d_store = create_when_open
