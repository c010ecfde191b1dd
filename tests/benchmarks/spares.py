"""How soon a job is back at its full size, with a spare and without."""

import time
from contextlib import closing

import clustersession as cs
from tests.benchmarks.launchers import Ours
from tests.benchmarks.local import ROUNDS, say, verdict
from tests.isolation import until


def first_step_of_a_new_rank(run, disturb):
    known = {pid for _, pid, _ in run.steps()}
    began = disturb()
    while not (new := [when for when, pid, _ in run.steps(began) if pid not in known]):
        assert time.time() < began + 300, "no rank joined"
        time.sleep(0.3)  # seldom, since looking takes CPU from what is measured
    return min(new) - began


def settle(session, run, count):
    until(lambda: list(session.nodes().state).count("spare") == count, 300)
    run.trains_at(3, 100, after=time.time())  # by which the script has reached its loop there


def measure(session, mode, count):
    def grow():
        now = time.time()
        session.scale(4, wait=False)
        return now

    with closing(Ours(session, mode)) as run:
        settle(session, run, count)
        lost = first_step_of_a_new_rank(run, run.kill_node)
        settle(session, run, count)
        return lost, first_step_of_a_new_rank(run, grow)


def spares():
    for count in (0, 1):
        env = {"OMP_NUM_THREADS": 1}
        with cs.start(cs.Local(gpus=0), nodes=3, spares=count, env=env) as session:
            for mode in ("elastic", "ddp") if count else ("elastic",):
                lost, grown = zip(
                    *(measure(session, mode, count) for _ in range(ROUNDS)), strict=True
                )
                worst = max(
                    say(f"spares={count}, {mode}: a lost node to full size", lost),
                    say(f"spares={count}, {mode}: scale to the new rank's first step", grown),
                )
                if count:
                    verdict("at most 0.3 s", worst <= 0.3)


BENCHMARKS = (spares,)
