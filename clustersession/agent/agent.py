"""Makes the node match its orders, and says how it stands."""

import asyncio
import functools
import json
import os
import socket
import sys
import threading
import traceback
from dataclasses import replace

from clustersession.agent.debug_log import DebugForwarder
from clustersession.agent.job_code import JobCodeFile
from clustersession.agent.launching import Launcher
from clustersession.agent.network import Greeter, Ports, Prober
from clustersession.agent.notice import Notice
from clustersession.agent.pipes import PipeReader
from clustersession.agent.process_tracker import ProcessTracker
from clustersession.agent.reserve import Reserve
from clustersession.agent.sampling import GpuWatcher
from clustersession.agent.unattended import Unattended
from clustersession.agent.uplink import Instruction, Uplink
from clustersession.agent.worker import NodeContext, Worker
from clustersession.host import cpus, interfaces, trees
from clustersession.host.gpus import Gpu, visible_gpus
from clustersession.host.libraries import add_bundled_libraries
from clustersession.host.processes import Process, keep_buffers_on_the_heap
from clustersession.host.tasks import TaskOwner
from clustersession.host.temp_files import FolderTaken, TempFiles, listen_at
from clustersession.model import debug, registry
from clustersession.model.orders import AgentConfig, NodeOrders, WorkerOrder
from clustersession.model.records import StackReply
from clustersession.model.status import Facts, NodeStatus
from clustersession.model.words import counted
from clustersession.protocol import codec
from clustersession.protocol.agent import AskStacks, JobCode, Shutdown, ToWorker
from clustersession.protocol.rank import KEY
from clustersession.transport.own_bundle import OwnBundle

_NVML_SECONDS = 60.0
_STALLED = ("waiting", "broken", "paused", "stopping", "stuck", "left")


class Agent:
    def __init__(self, config: AgentConfig, facts: Facts, gpus: list[Gpu], keeper: Process) -> None:
        self._facts, self._ready = facts, False
        self._costs_money = config.allocation.disposable
        self._uplink = Uplink(facts.folder, self._status, self._obey)
        self._tracker = ProcessTracker(facts.folder, keeper)
        threads = max(1, facts.cpus // (facts.ranks * config.allocation.neighbours))
        pipes = PipeReader()
        self._launcher = Launcher(self._tracker, pipes, facts.folder, threads, config.warm)
        self._workers: dict[int, Worker] = {}
        self._files = TempFiles(os.path.dirname(facts.folder))
        self._bundle = OwnBundle(self._files)
        self._copies = config.copies
        self._unattended = Unattended(config, facts, self._uplink, self._status)
        self._notice = Notice(facts.folder, self._take_notice)
        self._context = NodeContext(
            facts.folder,
            self._tracker,
            self._launcher,
            pipes,
            self._uplink,
            self._workers,
            self._files,
            functools.partial(self._restore, thorough=True),
            config.copies,
            self._notice,
        )
        self._gpus = GpuWatcher(gpus)
        self._ports = Ports()
        self._reserve = Reserve(facts.folder)
        self._prober = Prober(self._uplink.status_changed)
        self._newest_worker = self._looks = 0
        self._code = JobCodeFile(self._launcher.code_path, self._files, self._reserve)
        self._orders = NodeOrders()
        self._tasks = TaskOwner(_exit_after_crash)
        self._debug_log = DebugForwarder(self._uplink.spool)

    async def serve(self, listener: socket.socket) -> None:
        await asyncio.start_unix_server(self._uplink.serve, sock=listener)
        self._keep_own_files()
        self._tasks.start(self._files.maintain(self._restore))
        self._tasks.start(self._warm_up())
        self._tasks.start(self._unattended.run())
        while not self._unattended.may_end:
            await asyncio.sleep(1)
            running = [w for w in self._workers.values() if w.root and not w.root.exit.done()]
            if running:
                self._sample(running)
            self._unattended.note(is_working=any(map(self._is_working, running)))
            self._reserve.refill()

    def _keep_own_files(self) -> None:
        files, folder = self._files, self._facts.folder
        files.keep(folder, self._make_folder)
        for name in ("config.json", "environment.json", KEY):
            files.keep_file(f"{folder}/{name}")
        files.keep(f"{folder}/pids", self._tracker.write_pid_file)
        files.keep(f"{folder}/link.sock", self._listen_again)
        files.touched.append(self._facts.identity)
        above, name = os.path.split(self._copies)
        if above != os.path.dirname(folder):  # they are on a disk, and the rest is in memory
            files = TempFiles(above)
            self._tasks.start(files.maintain())
        files.read.append(name)

    def _make_folder(self) -> None:
        os.mkdir(self._facts.folder, 0o700)
        os.chdir(self._facts.folder)

    def _listen_again(self) -> None:
        listener = listen_at(f"{self._facts.folder}/link.sock")
        self._tasks.start(asyncio.start_unix_server(self._uplink.serve, sock=listener))

    def _restore(self, thorough: bool = False) -> None:
        try:
            self._bundle.restore_all(thorough)
        except FolderTaken as error:  # new ranks would run that user's code
            _exit_after_crash(error)

    def _is_working(self, worker: Worker) -> bool:
        """A loop that only the controller could set going again would run up a bill for ever."""
        loop = worker.status.loop
        return worker.is_busy and not (self._costs_money and loop and loop.phase in _STALLED)

    def _status(self) -> NodeStatus:
        facts, problem = self._facts, None
        if 0 < facts.gpus < facts.ranks:
            problem = (
                f"its {facts.ranks} ranks need a GPU each, and it has {counted(facts.gpus, 'GPU')}"
            )
        workers = tuple(worker.status for worker in self._workers.values())
        return NodeStatus(
            facts,
            self._ready,
            self._ports.spare,
            workers,
            self._prober.reach,
            problem,
            has_notice=self._notice.given_at is not None,
            frozen_peers=self._prober.frozen,
        )

    def _take_notice(self) -> None:
        for worker in self._workers.values():
            worker.take_notice()
        self._uplink.status_changed()

    def _obey(self, instruction: Instruction) -> None:
        match instruction:
            case JobCode():
                self._add_code(instruction)
            case NodeOrders():
                self._follow(instruction)
            case ToWorker():
                if worker := self._workers.get(instruction.worker):
                    worker.receive(instruction)
            case AskStacks():
                self._tasks.start(self._send_stacks(instruction))
            case Shutdown():
                self._tasks.start(self._shut_down())

    def _add_code(self, piece: JobCode) -> None:
        if piece.offset == 0:
            self._restore()
        was_awaited = self._code.awaited
        if question := self._code.add(piece):
            self._uplink.ask(question)
        elif was_awaited == piece.job:
            self._follow(self._orders)

    def _follow(self, orders: NodeOrders) -> None:
        self._orders = orders
        self._uplink.keep_pace(orders.pace)
        if orders.debug:
            self._start_debug_log()
        if new := sum(order.id > self._newest_worker for order in orders.workers):
            self._reserve.make_room(ranks=new)
        for given in orders.workers:
            order = replace(given, staging=True) if given.label.job == self._code.awaited else given
            if order.id > self._newest_worker:  # a stale order must not start a worker twice
                self._newest_worker = order.id
                self._workers[order.id] = self._new_worker(order)
                self._tasks.start(self._workers[order.id].live())
            if worker := self._workers.get(order.id):
                worker.obey(order)
        for number in self._workers.keys() - {order.id for order in orders.workers}:
            self._workers.pop(number).stop(within=0)
        self._prober.obey(orders.peers)
        if self._ports.replace(orders.used_ports):
            self._uplink.status_changed()
        self._gpus.refresh()

    def _new_worker(self, order: WorkerOrder) -> Worker:
        if order.config is None:
            return Worker(self._context, order)
        node_side = registry.find_runtime(order.config.runtime).load("node")
        worker: Worker = node_side.create_worker(self._context, order)
        return worker

    def _sample(self, running: list[Worker]) -> None:
        census, self._looks = self._tracker.census(), self._looks + 1
        is_due = self._looks % max(1, round(self._uplink.pace.hold)) == 0
        for worker in running:
            if tree := census.get(worker.root):
                worker.record_saves(tree)
                for sample in worker.samples(tree, self._gpus):
                    if is_due:
                        self._uplink.spool.add(sample)
        self._gpus.refresh()

    async def _send_stacks(self, asked: AskStacks) -> None:
        taking = (
            worker.inspector.stack(pid, label)
            for worker in self._workers.values()
            for pid, label in worker.processes().items()
            if label.job == asked.job
        )
        self._uplink.send_now(StackReply(asked.id, tuple(await asyncio.gather(*taking))))

    async def _warm_up(self) -> None:
        await self._launcher.warm_up()
        self._ready = True
        self._uplink.status_changed()

    async def _shut_down(self) -> None:
        census = self._tracker.census()
        for worker in self._workers.values():
            if worker.root and worker.root in census:
                worker.record_saves(census[worker.root])
        for tree in census.values():
            trees.kill_all(tree, spare_cleaners=True)
        for worker in self._workers.values():
            worker.flush_output()
        await self._uplink.drain()
        os._exit(0)

    def _start_debug_log(self) -> None:
        self._launcher.debug = True
        debug.log_to(self._debug_log)


def _exit_after_crash(error: BaseException) -> None:
    # A node that dies and says why is replaced. One that goes on half working hangs the job.
    traceback.print_exception(error)
    os._exit(1)


def run(folder: str, listener: int, keeper: Process) -> None:
    add_bundled_libraries()
    keep_buffers_on_the_heap()
    with open(f"{folder}/config.json") as file:
        config: AgentConfig = codec.decode(AgentConfig, json.load(file))
    gpus, given, identity = _find_gpus(), config.allocation, os.path.basename(folder)
    gpu_count = len(gpus) if given.gpus is None else given.gpus

    async def serve() -> None:
        facts = Facts(
            host=socket.gethostname(),
            identity=identity,
            interfaces=interfaces.candidates(given.address, config.network),
            probe_port=Greeter(given.address, identity).port,
            pid=os.getpid(),
            folder=folder,
            cpus=given.cpus or cpus.usable_cpus(),
            cpu_pool=identity if given.cpus else cpus.cpu_pool(),
            gpus=gpu_count,
            ranks=config.ranks_per_node or max(1, gpu_count),
        )
        await Agent(config, facts, gpus, keeper).serve(socket.socket(fileno=listener))

    asyncio.run(serve())


def _find_gpus() -> list[Gpu]:
    found: list[Gpu] = []
    finder = threading.Thread(target=lambda: found.extend(visible_gpus()), daemon=True)
    finder.start()
    finder.join(_NVML_SECONDS)
    if finder.is_alive():
        sys.exit(f"NVML did not list the GPUs within {_NVML_SECONDS:.0f} s")
    return found
