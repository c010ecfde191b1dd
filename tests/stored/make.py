"""python make.py: stores two small sessions, a checkpoint and a profile in the current folder.

Run it once for each new format, from a copy in a neutral folder, since paths are stored. What it
has made is never changed afterwards.
"""

import os
from pathlib import Path

import torch

import clustersession as cs
from clustersession import elastic

TALK = """
import sys, clustersession as cs
for step in range(3):
    print("step", step)
    cs.report(step, loss=1 / (step + 1))
print("warned", file=sys.stderr)
"""


def train(steps, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1).double()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    loop = elastic.Loop(model, optimizer, state={"best": 0.5}, **options)
    taken = []
    for step in loop.steps(steps):
        with step:
            loop.model(torch.full([2], step.index + 1.0).double()).square().backward()
            step.update()
        taken.append(step.index)
    return taken, model.weight.flatten().tolist()


CELL = """
from clustersession import elastic
import torch
model = torch.nn.Linear(1, 1)
loop = elastic.Loop(model, torch.optim.SGD(model.parameters()))
for step in loop.steps(1):
    with step:
        step.update()
        step.report(loss=0.5)
7
"""


def varied():
    """Whatever names a class or a module in stored data, and more jobs than the state keeps."""
    with cs.start(name="varied") as s:
        s.run(lambda: torch.ones(1 << 18)).wait()
        say = ["sh", "-c", "echo $0; echo $API_TOKEN >&2", "{role}/{index}"]
        s.run(say, runtime=cs.Roles(worker=1), env={"API_TOKEN": "hunter22"}).wait()
        s.execute("print('from a cell')")
        s.execute(CELL)
        for _ in range(10):
            s.run(["true"]).wait()


def main():
    os.environ["CLUSTERSESSION_HOME"] = "home"
    Path("talk.py").write_text(TALK)
    Path("clustersession.toml").write_text(
        '[profiles.big]\nprovider = "slurm"\ntime = "2h"\ngpus = 4\nnodes = 3\n'
    )
    with cs.start(name="stored", nodes=2, warm=False, python="python3", setup="true") as s:
        s.run("talk.py").wait()
        s.run(lambda: {"rank": int(os.environ["RANK"])}).wait()
        job = s.run(["sleep", "600"], max_restarts=0)
        while len(metrics := s.metrics()) == 0 or (metrics.job == job.id).sum() < 2:
            pass
        os.kill(s.ranks().pid[1], 9)
        while job.state != "failed":
            pass
    varied()
    train(3, checkpoint="checkpoints")


if __name__ == "__main__":
    main()
