"""What trains during a soak. Each ends once `stop` appears, and leaves its weights in a file."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import clustersession as cs
from tests import frameworks
from tests.integration.helpers import PATIENCE, printed
from tests.isolation import until
from tests.programs import drifting

ENDLESS = {"max_restarts": 10**6}


class Ddp:
    first_checkpoint = 20  # the step
    gives_up = False  # after a few restarts that have not got past its best step

    def __init__(self, stop):
        self.stop = str(stop)

    def start_session(self, provider):
        return cs.start(provider, nodes=3)

    def start_jobs(self, session):
        """By the names of their files."""
        return {"run": session.run(drifting.train, args=["run", self.stop], **ENDLESS)}

    def end(self, jobs):
        Path(self.stop).touch()

    def check(self, session, name, job, has_all_lines):
        [steps] = set(job.wait(PATIENCE))
        assert_equal(torch.load(f"{name}.pt"), drifting.plain(steps))
        if has_all_lines:
            check_lines(printed(job))


class Fsdp(Ddp):
    def start_jobs(self, session):
        return {"run": session.run(drifting.train, args=["run", self.stop, True], **ENDLESS)}


class TwoJobs(Ddp):
    def start_jobs(self, session):
        return {
            name: session.run(drifting.train, args=[name, self.stop], nodes=(1, 2), **ENDLESS)
            for name in ("first", "second")
        }


class Cell(Ddp):
    gives_up = True

    def start_jobs(self, session):
        session.push(train=drifting.train, stop=self.stop)
        ThreadPoolExecutor(1).submit(cs.attach(session.name).execute, "train('run', stop)")
        return {"run": until(session.jobs)[0]}


class Trainer(Ddp):
    first_checkpoint = 0  # until the session's own, the script's start stands in for one

    def start_session(self, provider):
        return frameworks.start("transformers.trainer", provider=provider)

    def start_jobs(self, session):
        return {"run": self._run(session, "run")}

    def end(self, jobs):
        """At a step that all ranks have yet to reach."""
        draft = Path(f"{self.stop}.new")
        draft.write_text(str(max(job.step for job in jobs) + 200))
        draft.rename(self.stop)

    def check(self, session, name, job, has_all_lines):
        job.wait(10 * PATIENCE)
        session.scale(3, timeout=2 * PATIENCE)
        self._run(session, "undisturbed", elastic=False).wait(10 * PATIENCE)
        assert_equal(torch.load(f"{name}.pt"), torch.load("undisturbed.pt"))

    def _run(self, session, name, **options):
        script = frameworks.SCRIPTS / "drifting_trainer.py"
        return session.run(script, args=[name, self.stop], warm=True, **ENDLESS, **options)


def assert_equal(weights, expected):
    torch.testing.assert_close(dict(weights), dict(expected), atol=1e-9, rtol=0)


def check_lines(lines):
    """A node that dies can take a process's last lines along, and no others."""
    numbers = defaultdict(list)
    for _, name, number in (words for words in map(str.split, lines) if len(words) == 3):
        numbers[name].append(int(number))
    assert numbers
    for name, seen in numbers.items():
        assert seen == list(range(len(seen))), name
