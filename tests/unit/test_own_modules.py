"""What an edit of one's own module does to the objects that a rank has already."""

import importlib
import pickle
import sys
import textwrap

import pytest

from clustersession.model.specs import Source
from clustersession.runtimes.cells.messages import Cell
from clustersession.runtimes.cells.worker.failures import CellError
from clustersession.runtimes.cells.worker.own_modules import OwnModules


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes modules, and lets the rank follow, as before a cell."""
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    monkeypatch.syspath_prepend(tmp_path)
    modules = OwnModules({})

    def save(**texts):
        sources = []
        for name, text in texts.items():
            path = tmp_path / f"{name.replace('_in_', '/')}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(text))
            sources.append(Source(str(path), path.read_bytes()))
        importlib.invalidate_caches()
        modules.follow(Cell("", str(tmp_path), modules=tuple(sources)))

    yield save
    for name in [name for name in sys.modules if name.startswith("mine")]:
        del sys.modules[name]


def test_giving_a_name_to_something_else_changes_neither(save):
    text = """
        def relu(): return "relu"
        def gelu(): return "gelu"
        class Small: pass
        class Large: pass
        activation, Default = {}
    """
    save(mine=text.format("relu, Small"))
    mine = importlib.import_module("mine")
    model = mine.Small()
    save(mine=text.format("gelu, Large"))
    assert (mine.relu(), mine.gelu(), mine.activation()) == ("relu", "gelu", "gelu")
    assert type(model) is mine.Small


@pytest.mark.parametrize("base", ["enum.Enum", "enum.IntEnum", "enum.Flag"])
def test_an_enums_members_stay_themselves(save, base):
    text = f"""
        import dataclasses, enum
        class Mode({base}):
            TRAIN = 1
            {{}}
        @dataclasses.dataclass(frozen=True)
        class Config:
            mode: Mode = Mode.TRAIN
        RATES = dict.fromkeys(Mode, 0.5)
    """
    save(mine=text.format(""))
    mine = importlib.import_module("mine")
    config = mine.Config()
    for member in ("TEST = 2", "OTHER = 4"):
        save(mine=text.format(member))
        assert config.mode is mine.Mode.TRAIN is mine.Mode(1) is mine.Mode["TRAIN"]
        assert mine.RATES[config.mode] == 0.5
        assert pickle.loads(pickle.dumps(config)) == config == mine.Config()


def test_functions_can_be_pickled_wherever_they_are_kept(save):
    text = "def relu(): return {}\nACTIVATIONS = [relu]"
    save(mine=text.format(1))
    mine = importlib.import_module("mine")
    kept = mine.relu
    save(mine=text.format(2))
    assert [f() for f in pickle.loads(pickle.dumps([kept, *mine.ACTIVATIONS]))] == [2, 2]


def test_two_functions_under_one_name_stay_apart(save):
    text = "def f(): return 1\nfirst = f\ndef f(): return {}"
    save(mine=text.format(2))
    mine = importlib.import_module("mine")
    save(mine=text.format(3))
    assert (mine.first(), mine.f()) == (1, 3)


def test_kept_methods_and_classes_and_inner_classes_get_the_new_code(save):
    text = """
        class Base:
            def size(self): return {0}
        class Model(Base):
            class Part:
                def size(self): return {0}
            def __init__(self, more): self.more = more
            def size(self): return super().size() + self.more * {0}
    """
    save(mine=text.format(1))
    mine = importlib.import_module("mine")
    hook, kind, part = mine.Model(10).size, mine.Model, mine.Model.Part()
    for number in (2, 3):
        save(mine=text.format(number))
        assert (hook(), kind(100).size(), part.size()) == (11 * number, 101 * number, number)
        assert type(pickle.loads(pickle.dumps(part))) is mine.Model.Part


def test_an_import_that_an_edit_adds_gets_the_edited_module(save):
    save(
        mine_in___init__="from .model import RATE\nfrom . import units",
        mine_in_model="RATE = 1",
        mine_in_units="SCALE = 1",
    )
    mine = importlib.import_module("mine")
    model = "from . import units\nfrom .units import SCALE\nRATE = SCALE"
    save(mine_in_model=model, mine_in_units="SCALE = 2")
    assert mine.RATE == 2


def test_an_edit_that_fails_halfway_is_made_up_for_by_the_next(save):
    text = "import enum\nMode = enum.Enum('Mode', 'A')\ndef rate(): return {}\n{}"
    save(mine=text.format(1, ""))
    mine = importlib.import_module("mine")
    rate, mode = mine.rate, mine.Mode.A
    with pytest.raises(CellError, match="ZeroDivisionError"):
        save(mine=text.format(2, "1 / 0"))
    save(mine=text.format(3, ""))
    assert (rate(), mode) == (3, mine.Mode.A)
