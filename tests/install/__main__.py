"""Installs the project in each way that the README offers, and tests what was installed.

python -m tests.install [--keep FOLDER] [--quick] [WAY ...]

Each way has other versions too. `git` and `conda` need micromamba, and `wheel` 7 GB of disk.
`pinned` is the wheel with the versions of constraints.txt, which `make test` runs.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[2]
TOOLS = ("pytest", "pytest-timeout", "hypothesis", "playwright")
NOT_IN_A_CLONE = (".venv*", ".*_cache", "__pycache__", "node_modules", "prebuilt", "static", "site")
# After the checks beside this file: tests that reach the private interfaces of torch and Ray.
CHOSEN = {
    "tour": ("first_steps", "tune_under_failures"),
    "elastic_faults": (
        "a_rank_can_be_lost_anywhere",
        "regrouping_leaks_no_thread_or_descriptor",
        "the_gpt_example_survives_a_kill_in_mixed_precision",
    ),
    "elastic_nccl": ("while_the_others_regroup", "optimizer_does_not_step"),
    "cells": (
        "sends_and_receives_are_no_collectives",
        "a_collective_that_the_others_never_call_fails_the_cell",
        "a_ddp_wrapper_goes_on_after_an_error_and_a_kill",
        "a_setup_cell_may_not_communicate",
    ),
    "cell_training": ("a_cell_trains_through_kills_and_rescales",),
    "why": ("a_running_cell_has_stacks", "unused_parameters_are_a_bug_that_is_not_retried"),
    "ray": (
        "an_unchanged_script_runs_and_each_worker_has_its_row_load_and_lines",
        "a_killed_nodes_work_runs_again_without_a_new_driver",
        "shrinking_lets_running_tasks_end_and_spares_the_head",
        "a_demand_that_no_node_can_meet_is_shown_and_a_ddp_job_can_follow",
        "rays_dashboard_answers_and_stopping_ray_keeps_the_nodes",
    ),
}
CHECKS = "tests/install/checks.py"
TESTS = [CHECKS] + [
    f"tests/integration/test_{file}.py::test_{name}" for file in CHOSEN for name in CHOSEN[file]
]
VERSIONS = """
import platform
from importlib.metadata import version
named = (f"{name} {version(name)}" for name in ("torch", "ray", "jupyterlab", "pandas"))
print(f"Python {platform.python_version()}", *named, sep=", ")
"""


def run(*argv, cwd=None):
    print("+", *argv, flush=True)
    subprocess.run(argv, cwd=cwd, check=True)


def pip(prefix, *wanted):
    run(prefix / "bin/python", "-m", "pip", "install", "--quiet", *wanted)


def wheel(clone, prefix, *options):
    """The newest of everything that pip finds. The wheel is built from the sdist."""
    run(sys.executable, "-m", "venv", builder := clone.with_name("builder"))
    pip(builder, "build")
    run(builder / "bin/python", "-m", "build", "--outdir", dist := clone.with_name("dist"), clone)
    (built,) = dist.glob("*.whl")
    run(sys.executable, "-m", "venv", prefix)
    pip(prefix, f"{built}[tour]", *options)


def pinned(clone, prefix):
    wheel(clone, prefix, "--no-compile", "--constraint", clone / "constraints.txt")


def git(clone, prefix):
    """The oldest that we claim: each dependency at its lower bound. conda's torch is smaller."""
    project = tomllib.loads((clone / "pyproject.toml").read_text())["project"]
    oldest = dict(each.split(">=") for each in project["dependencies"])
    python = project["requires-python"].removeprefix(">=")
    base = (f"python={python}", f"pytorch-cpu={oldest['torch']}", "pip")
    run("micromamba", "create", "-qy", "--prefix", prefix, "--channel", "conda-forge", *base)
    exact = ("torch", "ray")  # the others get the last patch of their oldest release
    pins = (
        f"{name}=={low}{'' if name.startswith(exact) else '.*'}" for name, low in oldest.items()
    )
    pip(prefix, f"clustersession[tour] @ git+{clone.as_uri()}", *pins)


def conda(clone, prefix):
    run("micromamba", "create", "-qy", "--prefix", prefix, "--file", "environment.yml", cwd=clone)


def check(way, folder, tests):
    clone, prefix, outside = folder / "clone", folder / "env", folder / "outside"
    if way is git:
        run("git", "clone", "--quiet", ROOT, clone)
    else:
        shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(*NOT_IN_A_CLONE))
    way(clone, prefix)
    pip(prefix, *TOOLS, "--constraint", clone / "constraints.txt")
    for name in ("tests", "notebooks"):
        shutil.copytree(clone / name, outside / name)
    shutil.copy(clone / "pyproject.toml", outside)  # for pytest's settings
    shutil.rmtree(clone)  # so that nothing installed can lean on it
    python = prefix / "bin/python"
    versions = subprocess.check_output([python, "-c", VERSIONS], text=True).strip()
    # With CI set, a missing chromium is a failure and not a skip.
    env = {**os.environ, "PATH": f"{prefix}/bin{os.pathsep}{os.environ['PATH']}", "CI": "1"}
    tested = subprocess.run([python, "-m", "pytest", *tests], cwd=outside, env=env, check=False)
    return tested.returncode == 0, versions


def main():
    ways = {way.__name__: way for way in (wheel, pinned, git, conda)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("ways", nargs="*", metavar="WAY", help=", ".join(ways))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the environments there")
    parser.add_argument("--quick", action="store_true", help="test only the demo and the panel")
    options = parser.parse_args()
    if unknown := set(options.ways) - set(ways):
        parser.error(f"there is no way {unknown.pop()!r}")
    chosen = options.ways or list(ways)
    if set(chosen) & {"git", "conda"} and not shutil.which("micromamba"):
        parser.error("micromamba is not on the PATH")
    os.environ.pop("PYTHONPATH", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile torch anew
    results = {}
    for name in chosen:
        with tempfile.TemporaryDirectory(prefix="cs-install-") as temporary:
            folder = Path(options.keep or temporary, name).absolute()
            try:
                results[name] = check(ways[name], folder, [CHECKS] if options.quick else TESTS)
            except subprocess.CalledProcessError:
                results[name] = False, "it could not be installed"
    for name, (passed, versions) in results.items():
        print(f"{name}: {'passed' if passed else 'FAILED'}: {versions}")
    sys.exit(not all(passed for passed, _ in results.values()))


if __name__ == "__main__":
    main()
