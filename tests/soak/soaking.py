"""Random faults during training, and what must hold after them."""

import contextlib
import random
import time
from collections import Counter
from dataclasses import dataclass

from clustersession.client.background_loop import run_blocking
from tests.cluster.bed import output, provider
from tests.integration.helpers import PATIENCE, controller_pid, train_on
from tests.isolation import until
from tests.soak.faults import Faults, NoVictim

_MOST_IN_A_ROW = 3


@dataclass(frozen=True)
class Setting:
    workload: type
    provider: str
    unshared: bool = False
    fills_disk: bool = False

    def __str__(self):
        extras = [name for name in ("unshared", "fills_disk") if getattr(self, name)]
        return "-".join([self.workload.__name__, self.provider, *extras])


def soak(setting, seed, count, folder):
    """`folder` is one that all hosts see, and the sessions' home lies in it.

    In the last third, the controller and one node are spared, to show whether they grow.
    """
    workload = setting.workload(folder / "stop")
    disk = _own_disk(folder / ".home") if setting.fills_disk else contextlib.nullcontext()
    with disk as home, workload.start_session(provider(setting.provider)) as session:
        jobs = workload.start_jobs(session)
        for job in jobs.values():
            job.wait_for(step=workload.first_checkpoint + 10, timeout=2 * PATIENCE)
        faults = Faults(session, setting.provider, random.Random(seed), home)
        struck, sizes = _strike(faults, count, jobs.values(), workload.gives_up)
        workload.end(jobs.values())
        for name, job in jobs.items():
            workload.check(session, name, job, has_all_lines=not struck["fill_disk"])
    print(f"{setting}, seed {seed}: {dict(struck)}")
    return sizes


def _strike(faults, count, jobs, gives_up):
    session, chance, struck, sizes = faults.session, faults.chance, Counter(), []
    best = [(job, 0) for job in jobs if gives_up]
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
            best = [(job, max(job.step, step)) for job, step in best]
            print(f"{time.strftime('%X')} {struck.total()} {fault.__name__}", flush=True)
            time.sleep(
                chance.choice([0, 0.01, 0.02, 0.05, 0.1, 0.2])
            )  # the next lands in its repair
        settle(session, jobs)
        for job, step in best:
            job.wait_for(step=step + 5, timeout=PATIENCE)
        is_due = faults.spared and struck.total() >= count * (2 / 3 + len(sizes) / 30)
        if is_due and (size := measure(session, faults)):
            sizes.append(size)
    return struck, sizes


@contextlib.contextmanager
def _own_disk(folder):
    folder.mkdir(exist_ok=True)
    output("mount", "-t", "tmpfs", "-o", "size=200M,mode=700", "tmpfs", folder)
    yield folder  # it goes with the bed, since the checks after the test still read it


def settle(session, jobs):
    def is_whole():  # from one snapshot, since tables would take much of the soak's CPU
        view = run_blocking(session._async._connection.snapshot())
        states = [each.state for each in view.jobs if each.id in {job.id for job in jobs}]
        assert not {"failed", "succeeded"} & set(states), [job.why() for job in jobs]
        at_work = sum(rank.state == "running" for rank in view.ranks) == len(view.nodes)
        return view.state == "ready" and at_work and set(states) == {"running"}

    until(is_whole, 2 * PATIENCE)
    for job in jobs:
        train_on(job, 2)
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
