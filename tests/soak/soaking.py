"""Random faults during one elastic training, and what must hold after them."""

import random
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import clustersession as cs
from tests.cluster.bed import provider
from tests.integration.helpers import PATIENCE, controller_pid, printed, train_on
from tests.isolation import until
from tests.programs import drifting
from tests.soak.faults import Faults, NoVictim

_MOST_IN_A_ROW = 3


def soak(kind, seed, count):
    """In the last third, the controller and one node are spared, to show whether they grow."""
    chance, struck, sizes = random.Random(seed), Counter(), []
    with cs.start(provider(kind), nodes=3) as session:
        job = session.run(drifting.train, max_restarts=10**6)
        job.wait_for(step=60, timeout=PATIENCE)  # past its first checkpoint
        faults = Faults(session, kind, chance)
        while struck.total() < count:
            if faults.spared is None and struck.total() >= count * 2 / 3:
                faults.spared = session.ranks().node[0]
            for _ in range(min(chance.randint(1, _MOST_IN_A_ROW), count - struck.total())):
                fault = faults.choose()
                try:
                    fault()
                except NoVictim:
                    break
                struck[fault.__name__] += 1
                print(f"{time.strftime('%X')} {struck.total()} {fault.__name__}", flush=True)
                time.sleep(chance.choice([0, 0.02, 0.1, 0.5]))  # the next lands in its repair
            settle(session, job)
            if faults.spared:
                sizes.append(measure(session, faults))
        Path("stop").touch()
        results = job.wait(PATIENCE)
    steps, expected = results[0][0], drifting.plain(results[0][0])
    assert results == [(steps, pytest.approx(expected, abs=1e-9, rel=0))] * len(results)
    check_lines(printed(job))
    print(f"{kind}, seed {seed}: {steps} steps in {job.attempt} attempts, {dict(struck)}")
    return [size for size in sizes if size]


def settle(session, job):
    def is_whole():
        assert job.state != "failed", job.why()
        ranks = session.ranks()
        at_work = (ranks.state == "running").sum() == len(session.nodes())
        return session.state == "ready" and job.state == "running" and at_work

    until(is_whole, 2 * PATIENCE)
    train_on(job)
    until(is_whole, 2 * PATIENCE)


def measure(session, faults):
    """Megabytes and descriptors, by process."""
    nodes, ranks = (t[t.node == faults.spared] for t in (session.nodes(), session.ranks()))
    if nodes.empty or ranks.empty:
        return None
    host, sizes = nodes.host.iloc[0], {}
    for name, where, pid in (
        ("controller", "login", controller_pid(session)),
        ("agent", host, int(nodes.pid.iloc[0])),
        ("rank", host, int(ranks.pid.iloc[0])),
    ):
        script = f"ps -o rss= -p {pid}; ls /proc/{pid}/fd | wc -l"
        kilobytes, descriptors = faults.run_on(where, "sh", "-c", script).split()
        sizes[name] = (int(kilobytes) / 1000, int(descriptors))
    return sizes


def check_lines(lines):
    """A node that dies can take a process's last lines along, and no others."""
    numbers = defaultdict(list)
    for _, name, number in (words for words in map(str.split, lines) if len(words) == 3):
        numbers[name].append(int(number))
    assert numbers
    for name, seen in numbers.items():
        assert seen == list(range(len(seen))), name
