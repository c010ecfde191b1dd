"""Runs the tutorial and the guides on local nodes, block by block, as a reader would."""

import configparser
import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import clustersession as cs
from tests.docs.pages import PAGES, blocks
from tests.engines import open_mpi

RUN = ("environment", "jobs", "logs", "diagnose", "files", "elastic", "roles", "mpi", "ray")
RUN += ("sweeps", "debugging")
RUN += ("fsdp", "notebooks", "controller", "sessions")  # the last one changes the nodes
# These need a cluster, a cloud, a GPU or a browser. test_names.py checks their examples.
NOT_RUN = ("ssh", "slurm", "kubernetes", "ec2", "laptop", "gpus", "panel")
NOT_RUN += ("data", "porting")  # the first has only parts of scripts, and the second its own tests
NOT_RUN += ("frameworks",)  # its script is the reader's


def follow(page):
    namespace = {"__name__": "__main__"}
    shell = None
    for block in blocks(page):
        if "not run" in block.marks or block.language in ("text", "toml"):
            continue
        print(f"--- {block.place}")
        if "file" in block.marks:
            path = Path(block.marks["file"])
            path.parent.mkdir(exist_ok=True)
            path.write_text(block.source)
        elif block.language == "sh":
            namespace["output"] = run_commands(block.source, "fails" in block.marks)
        elif block.language == "ipython":
            shell = shell or new_shell(namespace)
            namespace["output"] = run_cell(shell, block.source)
        else:
            exec(compile(block.source, block.place, "exec"), namespace)


def run_commands(source, fails):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-ec", source],
        env={**os.environ, "PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    print(done.stdout)
    assert (done.returncode != 0) == fails
    return done.stdout


def new_shell(namespace):
    config = Config({"HistoryManager": {"enabled": False}})
    return InteractiveShell(config=config, ipython_dir=os.getcwd(), user_ns=namespace)


def run_cell(shell, source):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        result = shell.run_cell(source)
    print(printed.getvalue())
    result.raise_error()
    return printed.getvalue()


@pytest.fixture(autouse=True)
def _keep_the_main_module(monkeypatch):
    """An IPython shell puts its own in that place."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


def test_tutorial():
    follow("docs/tutorial.md")
    assert cs.attach("first").state == "stopped"


def test_the_contributors_provider_runtime_and_verb(monkeypatch):
    """The folder stands in for an installed package, with the entry points that the page shows."""
    entry_points = configparser.ConfigParser()
    for block in blocks("CONTRIBUTING.md"):
        if block.language == "toml":
            entry_points.read_dict(tomllib.loads(block.source)["project"]["entry-points"])
    Path("example-1.dist-info").mkdir()
    Path("example-1.dist-info/METADATA").write_text("Name: example\nVersion: 1\n")
    with open("example-1.dist-info/entry_points.txt", "w") as file:
        entry_points.write(file)
    monkeypatch.setenv("PYTHONPATH", os.getcwd())

    follow("CONTRIBUTING.md")

    scratch = Path(os.environ["CLUSTERSESSION_HOME"], "sessions/default/1/scratch")
    assert list(scratch.iterdir()) == []
    assert run_commands("python -c 'from hosts_verb import hosts; hosts()'", fails=False) == "0\n"


def test_no_guide_is_forgotten():
    guides = {Path(page).stem for page in PAGES if page.startswith("docs/guides/")}
    assert guides == {*RUN, *NOT_RUN}


class TestGuides:
    """They share one session, and assume that it is the only live one."""

    @pytest.fixture(scope="class")
    @staticmethod
    def session(home):
        with cs.start(cs.Local(gpus=0), nodes=2, name="demo") as session:
            yield session

    @pytest.mark.parametrize("guide", RUN)
    def test_guide(self, session, guide):
        if guide == "mpi":
            open_mpi(4)  # skips the test where it is missing
        try:
            follow(f"docs/guides/{guide}.md")
        finally:
            for job in session.jobs():
                job.cancel()
