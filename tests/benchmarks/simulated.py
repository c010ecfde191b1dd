"""Nodes that exist only as the far ends of links. One process plays all their agents.

Like SSH nodes they probe their neighbours, and each rank acts as if it ran the elastic loop.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import socket
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import ClassVar

from clustersession.agent.spool import joined
from clustersession.host import daemon
from clustersession.model.metrics import Load
from clustersession.model.records import Output, Report, Reports, Sample
from clustersession.model.specs import Allocation
from clustersession.model.status import Facts, Interface, LoopStatus, NodeStatus, WorkerStatus
from clustersession.protocol import codec, frames
from clustersession.protocol.agent import Batch, Heartbeat, NodeOrders, Shutdown, ToAgent, Update
from clustersession.protocol.operations import Operation, Quit
from clustersession.transport.opening import Arrival
from clustersession.transport.remote.server import Performer


@dataclass(frozen=True)
class Simulated:
    name: ClassVar[str] = "simulated"
    socket: str

    def capacity(self, session):
        return None

    def connect(self, session, desk):
        return Provider(self.socket)

    @contextlib.contextmanager
    def quiet(self):
        """Meanwhile the agents send heartbeats, and no records."""
        (mark := Path(f"{self.socket}.quiet")).touch()
        try:
            yield
        finally:
            mark.unlink()


def register(folder):
    """As an installed package would. The folder must be on the path of client and controller."""
    (info := Path(folder, "simulated-1.dist-info")).mkdir(exist_ok=True)
    (info / "METADATA").write_text("Name: simulated\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[clustersession.providers]\nsimulated = {__spec__.name}:Simulated\n"
    )


@contextlib.contextmanager
def running(folder):
    """Starts the process that plays the agents, and yields the provider's spec."""
    path = str(Path(folder, "simulated.sock"))
    argv, root = [sys.executable, "-m", __spec__.name, path], Path(__file__).parents[2]
    with subprocess.Popen(argv, cwd=root, stdout=subprocess.PIPE) as agents:
        try:
            agents.stdout.read()
            yield Simulated(path)
        finally:
            agents.kill()


@dataclass
class Provider:
    socket: str

    async def allocate(self, node):
        return Allocation(f"host-{node}")

    async def open(self, allocation):
        line = socket.socket(socket.AF_UNIX)
        line.connect(self.socket)  # which waits, where asyncio's fails at a full backlog
        return Link(*await asyncio.open_unix_connection(sock=line))

    def doubt(self):
        pass

    async def release(self, node, clean):
        pass

    async def close(self):
        pass


@dataclass
class Link:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def write(self, data):
        self.writer.write(data)

    async def wait(self):
        return 0, ""

    async def close(self):
        self.writer.close()


class Agent:
    def __init__(self, name, sink):
        number = int(name.rpartition("-")[2])
        network = (Interface("eth0", f"10.0.{number >> 8}.{number & 255}"),)
        self.facts = Facts(name, name, network, 1, number + 1, f"/tmp/{name}", 64, name, 0, 1)
        self.sink, self.ports, self.spare_ports = sink, (), itertools.count(20000)
        self.workers, self.labels, self.said = {}, {}, None
        self.batches = 0

    def obey(self, orders):
        self.pace = orders.pace
        self.ports = tuple(port for port in self.ports if port not in orders.used_ports)
        self.ports += tuple(itertools.islice(self.spare_ports, 3 - len(self.ports)))
        self.workers = {order.id: self._worker(order) for order in orders.workers}
        reach = {peer.identity: {peer.addresses[0]: True} for peer in orders.peers}
        status = NodeStatus(self.facts, True, self.ports, tuple(self.workers.values()), reach)
        if status != self.said:
            self.said = status
            self.sink.write(frames.pack(Update(status, self.batches)))

    async def keep_time(self):
        """A sample, a line and a report a second, sent at the pace that was ordered."""
        await asyncio.sleep(random.random())
        while True:
            seconds = max(1, round(self.pace.hold))
            for _ in range(round(seconds / self.pace.heartbeat) - 1):
                await asyncio.sleep(self.pace.heartbeat)
                self.sink.write(frames.pack(Heartbeat()))
            await asyncio.sleep(self.pace.heartbeat)
            now, records = time.time(), []
            is_quiet = os.path.exists(f"{sys.argv[1]}.quiet")
            for worker in (w for w in self.workers.values() if w.loop and not is_quiet):
                label, size = self.labels[worker.id], worker.loop.world_size
                records.append(Sample(now, label, Load(100.0, 1 << 30)))
                for at in (now - ago for ago in reversed(range(seconds))):
                    report = Report(at, label.attempt, int(at), label.rank, size, {"loss": 0.5})
                    records.append(Output(at, worker.id, label, "stdout", b"step %d\n" % at))
                    records.append(Reports(label, codec.to_line(report)))
            self.batches += bool(records)
            self.sink.write(
                frames.pack(Batch(self.batches, joined(records)) if records else Heartbeat())
            )

    def _worker(self, order):
        if order.stop_within is not None:
            return WorkerStatus(order.id, gone=True)
        loop_order, attempt, rank = order.loop_order, order.label.attempt, order.label.rank
        size, serial = (
            int(order.env["WORLD_SIZE"]),
            loop_order.directive.serial if loop_order else 0,
        )
        if loop_order and loop_order.seat:
            attempt, rank, size = (
                loop_order.seat.attempt,
                loop_order.seat.rank,
                loop_order.seat.world_size,
            )
        self.labels[order.id] = replace(order.label, attempt=attempt, rank=rank)
        phase = "left" if loop_order and loop_order.leave else "training"
        loop = LoopStatus(phase, attempt, rank, size, True, serial)
        return WorkerStatus(order.id, pid=order.id, loop=loop)


async def attend(source, sink):
    with contextlib.closing(sink), contextlib.suppress(EOFError, OSError):
        marker = re.search(rb"echo (\w+) inside", await source.readline())[1]
        sink.write(b"%b inside\n%b python\n" % (marker, marker))
        while not (size := await source.readline()).strip().isdigit():
            pass
        await source.readexactly(int(size))
        request = json.loads(await source.readline())
        arrival = asdict(Arrival(True, "", "/tmp", "/tmp", "python", {}))
        sink.write(b"%b %b\n%b linked\n" % (marker, json.dumps(arrival).encode(), marker))
        if request["task"] == "link":
            agent = Agent(request["node"], sink)
            agent.obey(NodeOrders())
            clock = asyncio.create_task(agent.keep_time())
            try:
                while not isinstance(message := await frames.receive(ToAgent, source), Shutdown):
                    if isinstance(message, NodeOrders):
                        agent.obey(message)
            finally:
                clock.cancel()
        elif request["task"] == "serve":  # they share the client's folder
            while not isinstance(operation := await frames.receive(Operation | Quit, source), Quit):
                sink.write(frames.pack(Performer().perform(operation)))


async def serve(path):
    await asyncio.start_unix_server(attend, path, backlog=1024)
    os.dup2(2, 1)  # which tells the starter that it listens
    await asyncio.Event().wait()


if __name__ == "__main__":
    daemon.raise_file_limit()
    asyncio.run(serve(sys.argv[1]))
