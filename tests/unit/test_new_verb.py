"""A verb is declared once, in a file of its own or in a runtime's `verbs` module."""

import os
import subprocess
import sys

RUNTIME = """
from clustersession.model.registry import Runtime
PLUGIN = Runtime(__name__)
"""
RUNTIME_VERBS = """
import click
from clustersession.frontends.verbs import extends, verb
from clustersession.model.errors import BadInput

@verb(only="notebook")
async def plot():
    print("plotted")

@extends("run")
@click.option("--shards", type=int)
async def with_shards(arguments, shards):
    raise BadInput(f"{shards} shards on {arguments['runtime']}")
"""
OWN_VERB = """
from clustersession.frontends.verbs import verb

@verb()
async def greet():
    print("greeted")
"""
PROGRAM = """
from click.testing import CliRunner
from IPython.core.interactiveshell import InteractiveShell
import clustersession.frontends.verbs
clustersession.frontends.verbs.__path__.append("more_verbs")
from clustersession.frontends.cli.main import verbs

def terminal(line):
    result = CliRunner().invoke(verbs, line.split())
    print(result.output.splitlines()[-1] if result.output else result.exception)

for line in ("greet", "plot", "run --shards 3 --runtime sharded train.py"):
    terminal(line)
shell = InteractiveShell.instance()
shell.run_line_magic("load_ext", "clustersession")
for line in ("greet", "plot"):
    shell.run_line_magic("cluster", line)
"""


def test_verbs_are_offered_where_they_say_and_a_runtime_can_add_options(tmp_path):
    files = {
        "more_verbs/greeting.py": OWN_VERB,
        "sharded/__init__.py": RUNTIME,
        "sharded/verbs.py": RUNTIME_VERBS,
        "sharded-1.dist-info/METADATA": "Name: sharded\nVersion: 1\n",
        "sharded-1.dist-info/entry_points.txt": "[clustersession.runtimes]\nsharded=sharded:PLUGIN",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    env = {**os.environ, "CLUSTERSESSION_HOME": str(tmp_path), "IPYTHONDIR": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=env, text=True
    )
    greeted, refused, extended, *in_notebook = output.splitlines()
    assert (greeted, extended) == ("greeted", "3 shards on sharded")
    assert "No such command 'plot'" in refused
    assert in_notebook == ["greeted", "plotted"]
