"""The user's own code in cells: edited modules, and classes that travel by value."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import clustersession as cs
from tests.integration.helpers import PATIENCE, kill_controller, write
from tests.isolation import until

RECIPE = """
    from units import SCALE

    RATE = {0} * SCALE

    def rate():
        return {0}

    class Base:
        def size(self):
            return {0}

    class Model(Base):
        def size(self):
            return super().size() + 100
"""
NOTEBOOK = """
    import collections, pickle, torch
    import clustersession as cs

    Sample = collections.namedtuple("Sample", "value")

    class Net(torch.nn.Linear):
        class Options:
            pass

    class Unsent:
        class Options:
            pass

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return Sample(index)

    def first(samples):
        return samples[0]

    def train():
        torch.save([Net(2, 2), Net.Options()], "trained.pt")
        options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": first}
        return [it.value for it in torch.utils.data.DataLoader(Numbers(), **options)]

    s = cs.attach("warm")
    assert s.run(train, nodes=1).wait(240) == [[0, 1]]
    s.push(model=Net(2, 2), options=Unsent.Options())
    s.execute("import torch; torch.save([model, options], 'pushed.pt')", ranks=0)
    for name, inner in {"trained.pt": Net.Options, "pushed.pt": Unsent.Options}.items():
        assert list(map(type, torch.load(name, weights_only=False))) == [Net, inner]
"""


@pytest.fixture
def s(trio):
    yield trio
    trio.reset_cells()


def test_an_edit_reaches_old_and_new_ranks_alike(s):
    s.scale(1, timeout=PATIENCE)
    write("units.py", "SCALE = 1")
    write("recipe.py", RECIPE.format(1))
    s.execute(
        "import pickle, recipe\nfrom recipe import RATE, rate as imported\n"
        "class Own(recipe.Model): pass\n"
        "model, own, kept, first = recipe.Model(), Own(), [recipe.rate], recipe.rate()",
        setup=True,
    )
    everything = "recipe.rate(), imported(), kept[0](), RATE, model.size(), own.size(), first"
    write("recipe.py", RECIPE.format(2))
    assert s.execute(everything) == [(2, 2, 2, 2, 102, 102, 1)]
    write("units.py", "SCALE = 10")
    kill_controller(s)
    s.scale(2, timeout=PATIENCE)
    assert s.execute(everything) == [(2, 2, 2, 20, 102, 102, 1)] * 2
    assert s.execute("type(pickle.loads(pickle.dumps(model))) is recipe.Model") == [True] * 2

    write("recipe.py", "def rate(:")
    with pytest.raises(cs.CellFailed, match=r"(?s)SyntaxError.*recipe\.py cannot be loaded"):
        s.execute("1")
    write("recipe.py", RECIPE.format(3))
    s.execute("1", ranks=0)
    assert s.execute(everything) == [(3, 3, 3, 30, 103, 103, 1)] * 2


def test_a_rank_that_joins_a_running_cell_gets_the_code_that_the_others_run(s):
    s.scale(1, timeout=PATIENCE)
    write("shape.py", "WIDTH = 2")
    cell = """
import time, torch, shape
from clustersession import elastic
model = torch.nn.Linear(shape.WIDTH, 1)
loop = elastic.Loop(model, torch.optim.SGD(model.parameters(), 0.1))
for step in loop.steps(10**6):
    with step:
        loop.model(torch.ones(shape.WIDTH)).backward()
        step.update()
    open("training", "w").close()
    time.sleep(0.05)
    if loop.world_size == 2:
        loop.stop()
shape.WIDTH
"""
    with ThreadPoolExecutor() as pool:
        running = pool.submit(s.execute, cell)
        until(Path("training").exists, PATIENCE)
        write("shape.py", "WIDTH = 3")
        s.scale(2, timeout=PATIENCE)
        assert running.result(PATIENCE) == [2, 2]
    assert s.execute("shape.WIDTH") == [3, 3]


def test_a_notebooks_classes_can_be_saved_and_reach_spawned_loader_workers(s):
    subprocess.run([sys.executable, write("notebook.py", NOTEBOOK)], check=True)


def test_a_class_from_the_functions_own_module_can_be_pickled(s, monkeypatch):
    monkeypatch.syspath_prepend(".")
    source = """
        import pickle

        class Config:
            pass

        def check():
            return type(pickle.loads(pickle.dumps(Config()))) is Config
    """
    write("experiment.py", source)
    assert s.run(__import__("experiment").check, nodes=1).wait(PATIENCE) == [True]
