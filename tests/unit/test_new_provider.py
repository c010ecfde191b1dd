"""One new file is a whole provider: its flags, form, profile keys and `gc` follow from it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import clustersession as cs
from clustersession.providers.resources import this_owner

# As a third party writes one: a plain dataclass, with no declarations of ours.
PLAIN = """
from __future__ import annotations
from dataclasses import dataclass, field
from typing import ClassVar
from clustersession.model.specs import Allocation
from clustersession.providers.subprocess_link import SubprocessLink

@dataclass
class Plain:
    name: ClassVar[str] = "plain"
    project: str
    cores: int = 2
    timeout: float = 1.5
    spot: str = "never"
    encrypted: bool = True
    ports: list[int] = field(default_factory=list)

    def capacity(self, session): pass
    def connect(self, session, desk): return Nodes()

class Nodes:
    async def allocate(self, node): return Allocation("here", "127.0.0.1")
    async def open(self, allocation): return await SubprocessLink.start(["sh"])
    async def release(self, node, clean): pass
    async def close(self): pass
    def doubt(self): pass
"""
BUILT_IN = """
from dataclasses import dataclass, field
from pathlib import Path
from clustersession.providers.local import Local
from clustersession.providers.options import option
from clustersession.providers.resources import Resource

@dataclass
class LockCleaner:
    rack: str = field(default="a", metadata=option("The rack to search."))

    async def find(self, sessions, failed):
        found = sorted(Path(self.rack).glob("*.lock"))
        return [Resource(self.rack, "lock", str(p), "", "s", p.stem, p.read_text()) for p in found]

    async def remove(self, resource):
        Path(resource.id).unlink()

@dataclass(frozen=True)
class Rack(Local):
    name, title, cleaner = "rack", "Our rack", LockCleaner
    shelf: int = field(default=1, metadata=option("Which shelf.", selects=True, main=True))
    plan: str | None = field(default=None, metadata=option("A floor plan.", is_path=True))

PLUGIN = Rack
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A copy of the package with one more file, and two installed providers, one of them broken."""
    folder = tmp_path_factory.mktemp("site")
    shutil.copytree(Path(cs.__file__).parent, folder / "clustersession")
    (folder / "clustersession/providers/rack.py").write_text(BUILT_IN)
    (folder / "plain.py").write_text(PLAIN)
    (info := folder / "plain-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plain\nVersion: 1\n")
    entries = "[clustersession.providers]\nplain = plain:Plain\nbroken = missing:Module\n"
    (info / "entry_points.txt").write_text(entries)
    return folder


@pytest.fixture
def python(site, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env |= {"PYTHONPATH": str(site), "CLUSTERSESSION_HOME": str(tmp_path / "home")}
    env |= {"AWS_CONFIG_FILE": os.devnull, "AWS_EC2_METADATA_DISABLED": "true"}

    def python(*arguments, status=0):
        argv = [sys.executable, *arguments]
        done = subprocess.run(
            argv, env=env, cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return python


@pytest.fixture
def cli(python):
    return lambda line, status=0: python("-m", "clustersession", *line.split(), status=status)


@pytest.fixture
def settings_after(cli, tmp_path):
    def settings_after(line):
        try:
            status = json.loads(cli(f"{line} --no-warm --json"))
        finally:
            cli("down")
        assert [node["state"] for node in status["nodes"]] == ["ready"]
        (record,) = tmp_path.glob("home/sessions/default/*/session.json")
        return status["provider"], json.loads(record.read_text())["spec"]["settings"]

    return settings_after


def test_a_plain_dataclass_gets_flags_even_where_their_names_are_taken(settings_after):
    flags = "--cores 8 --plain-timeout 2.5 --plain-spot often --no-encrypted --ports 1 --ports 2"
    wanted = {"cores": 8, "timeout": 2.5, "spot": "often", "encrypted": False, "ports": [1, 2]}
    assert settings_after(f"up plain --project p {flags}") == ("plain", {"project": "p", **wanted})


def test_a_flag_selects_the_new_provider_and_has_its_help(cli, settings_after):
    assert "--shelf NUMBER [rack] Which shelf." in " ".join(cli("up --help").split())
    assert "shelf must be a whole number, not 'top'" in cli("up --shelf top", status=2)
    assert settings_after("up --shelf 3 --gpus 0") == (
        "rack",
        {"gpus": 0, "shelf": 3, "plan": None},
    )


def test_it_has_a_name_a_form_and_profile_keys(python, tmp_path):
    (tmp_path / "plan.txt").touch()
    (tmp_path / "clustersession.toml").write_text(
        '[low]\nprovider="rack"\nshelf=2\nplan="plan.txt"'
    )
    code = """if True:
        import json, pathlib, clustersession as cs
        from clustersession.frontends.jupyter.views import forms
        here = pathlib.Path.cwd()
        assert "Rack" in dir(cs)
        assert forms.read("low", {}, here)[0] == cs.Rack(shelf=2, plan=str(here / "plan.txt"))
        plain, _ = forms.read("plain", {"project": "7", "encrypted": "no", "ports": "1 2"}, here)
        assert (plain.project, plain.encrypted, plain.ports) == ("7", False, [1, 2])
        print(json.dumps(forms.choices(here)[0], default=vars))
    """
    forms = {
        c["title"]: {f["name"]: f for f in c["fields"]} for c in json.loads(python("-c", code))
    }
    shelf, plain = forms["Our rack"]["shelf"], forms["plain"]
    assert (shelf["kind"], shelf["help"], shelf["main"]) == ("number", "Which shelf.", True)
    assert (plain["project"]["main"], plain["cores"]["hint"]) == (True, "2")
    assert (plain["encrypted"]["kind"], plain["encrypted"]["checked"]) == ("switch", True)
    assert "broken" not in forms


def test_gc_removes_our_leftovers_although_another_provider_is_not_set_up(cli, tmp_path):
    for name, owner in {"a/ours": this_owner(), "a/theirs": "x@y", "b/far": this_owner()}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.lock").write_text(owner)
    listed = json.loads(cli("gc --json --yes"))
    assert [(each["provider"], each["kept"]) for each in listed] == [
        ("rack", False),
        ("rack", True),
    ]
    assert {path.stem for path in tmp_path.glob("?/*.lock")} == {"theirs", "far"}
    assert "--rack is for rack" in cli("gc ec2 --rack b --yes", status=2)
    cli("gc --rack b --yes")
    assert {path.stem for path in tmp_path.glob("?/*.lock")} == {"theirs"}
