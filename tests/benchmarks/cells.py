"""Cells on local nodes, beside ipyparallel."""

import logging
import os
import tempfile
import time

from tests.benchmarks.local import ROUNDS, say, verdict

CELLS_A_TURN = 100


def milliseconds(run):
    began = time.perf_counter()
    run()
    return 1000 * (time.perf_counter() - began)


def empty_cell(session):
    import ipyparallel

    session.scale(3)
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as os.environ["IPYTHONDIR"]:
        cluster = ipyparallel.Cluster(n=3, log_level=logging.ERROR, controller_ip="127.0.0.1")
        with cluster as client:
            view = client[:]
            session.execute("pass")
            for _ in range(2 * ROUNDS):
                for _ in range(CELLS_A_TURN):
                    ours.append(milliseconds(lambda: session.execute("pass")))
                for _ in range(CELLS_A_TURN):
                    theirs.append(milliseconds(lambda: view.execute("pass", block=True)))
    session.reset_cells()
    ratio = say("An empty cell: ipyparallel", theirs, "ms") / say("An empty cell: ours", ours, "ms")
    verdict(f"{ratio:.1f} times faster than ipyparallel (10)", ratio >= 10)


BENCHMARKS = (empty_cell,)
