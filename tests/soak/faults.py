"""What can befall a session. Each fault starts its harm, and does not wait for the repair."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import clustersession as cs
from tests.cluster.bed import bed
from tests.integration.helpers import PATIENCE, controller_pid, messages
from tests.isolation import until


class Faults:
    def __init__(self, session, kind, chance, disk=None):
        """`disk` holds the session's folder, and may be filled."""
        self.disk = disk
        self.session, self.chance, self.remote = session, chance, kind != "local"
        self.spared = None  # a node that is left alone; then the controller is, too

    def choose(self):
        """A new node takes ten times the CPU of a new rank, so its faults are the rarer ones."""
        weights = {
            self.kill_rank: 100,
            self.freeze_rank: 25,
            self.drop_link: 30,
            self.kill_controller: 15 * (self.spared is None),
            self.fill_disk: 10 * bool(self.disk),
            self.flicker: 8 * self.remote,
            self.freeze_node: 5,
            self.rescale: 4,
            self.kill_agent: 1,
            self.freeze_agent: 1,
            self.kill_node: 1,
            self.restart_node: 1,
            self.two_clients: 1,
            self.kill_client: 1,
            self.crash_host: self.remote,
            self.cut_host: self.remote,
        }
        return self.chance.choices(list(weights), list(weights.values()))[0]

    def kill_rank(self):
        self._signal(self._pick(self.session.ranks()), "KILL")

    def freeze_rank(self):
        self._signal(self._pick(self.session.ranks()), "STOP")

    def kill_agent(self):
        self._signal(self._node(), "KILL")

    def freeze_agent(self):
        self._signal(self._node(), "STOP")

    def freeze_node(self):
        """All of its processes, for about as long as it takes to notice that."""
        node = self._node()
        listed = self.run_on(node.host, "ps", "-eo", "pid=,ppid=").splitlines()
        parents = dict(map(int, line.split()) for line in listed)
        if parents.get(agent := int(node.pid), 1) == 1:  # it has gone, or its keeper has
            raise NoVictim
        pids = [parents[agent], agent, *(pid for pid in parents if parents[pid] == agent)]
        self.run_on(node.host, "kill", "-STOP", *pids)
        time.sleep(self.chance.uniform(1, 2.5))
        self.run_on(node.host, "kill", "-CONT", *reversed(pids))

    def kill_node(self):
        self.session.kill(self._node().node, replace=True, wait=False)

    def restart_node(self):
        with contextlib.suppress(cs.BadInput):  # it was on its way out
            self.session.restart(self._node().node, wait=False)

    def rescale(self):
        self.session.scale(self.chance.randint(2, 3), wait=False)

    def two_clients(self):
        def command(method, *arguments):
            with contextlib.suppress(cs.Overtaken, cs.BadInput):
                getattr(cs.attach(self.session.name), method)(*arguments, timeout=2 * PATIENCE)

        node = self._node().node
        commands = [("scale", 2), ("scale", 3), ("restart", node), ("kill", node, True)]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda each: command(*each), self.chance.sample(commands, 2)))

    def kill_client(self):
        """Once it has given its command, and while it waits."""

        def commands():
            return self.session.events().kind.isin(["scale", "restart"]).sum()

        size, before = self.chance.randint(2, 3), commands()
        verb = self.chance.choice([["scale", str(size)], ["restart", self._node().node]])
        argv = [sys.executable, "-m", "clustersession", *verb, "--session", self.session.name]
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as client:
            until(lambda: client.poll() is not None or commands() > before)
            client.kill()

    def kill_controller(self):
        self.session.nodes()  # which starts one
        with contextlib.suppress(ProcessLookupError):
            os.kill(controller_pid(self.session), signal.SIGKILL)

    def drop_link(self):
        node = self._node()
        listed = self.run_on(node.host, "ps", "-eo", "pid,ppid,args").splitlines()
        parents = {int(line.split()[1]) for line in listed[1:]}
        relays = [int(line.split()[0]) for line in listed if "stdin=sys.stdin.buffer" in line]
        if spare := [pid for pid in relays if pid not in parents]:
            self.run_on(node.host, "kill", "-KILL", self.chance.choice(spare))

    def crash_host(self):
        host = self._node().host
        bed("crash", host)
        bed("boot", host)

    def cut_host(self):
        """Until it is given up, unless it may hold the only copy of the state."""
        node = self._node()
        bed("cut", node.host)

        def is_noticed():
            nodes = self.session.nodes().set_index("node")
            ranks = self.session.ranks().query("state == 'running'")
            of_its_job = ranks[ranks.job.isin(ranks.job[ranks.node == node.node])]
            others = set(of_its_job.node) - {node.node}
            return node.node not in nodes.index or (
                nodes.state[node.node] != "ready"
                and (nodes.state[node.node] != "unreachable" or not others)
            )

        until(is_noticed, PATIENCE)
        bed("heal")

    def flicker(self):
        bed("cut", self._node().host)
        self.session.job()
        bed("heal")

    def fill_disk(self):
        """And kill a rank while it is full."""

        def count(kind):
            return len(messages(self.session, kind))

        full, gaps, filler = count("history_full"), count("history_gap"), self.disk / "filler"
        victim = self._pick(self.session.ranks())

        def fill():  # again and again, since the controller gives up its reserve
            with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
                while True:
                    file.write(bytes(1 << 20))
            return count("history_full") > full

        until(fill, PATIENCE)
        self._signal(victim, "KILL")
        filler.unlink()
        until(lambda: count("history_gap") > gaps, PATIENCE)

    def run_on(self, host, *argv):
        """What it aims at may have gone by now."""
        argv = ["testbed", "on", host if self.remote else "login", *map(str, argv)]
        return subprocess.run(argv, capture_output=True, text=True, check=False, cwd="/").stdout

    def _node(self):
        return self._pick(self.session.nodes())

    def _pick(self, table):
        rows = table[table.pid.notna() & (table.node != self.spared)]
        if rows.empty:
            raise NoVictim
        return rows.iloc[self.chance.randrange(len(rows))]

    def _signal(self, row, name):
        for host in self.session.nodes().query("node == @row.node").host:
            self.run_on(host, "kill", f"-{name}", int(row.pid))


class NoVictim(Exception):
    pass
