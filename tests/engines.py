"""The MPIs, TensorFlow and old Python that `make test` sets up beside our own environment."""

import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[1]
MPI_PROCESSES = ("mpirun", "orterun", "prterun", "orted", "prted", "stub.py")


def open_mpi(version):
    """The `env` of a job that uses it. Ranks yield, since the test bed's hosts share their CPUs."""
    env = {"OMPI_MCA_mpi_yield_when_idle": "1", "PATH": os.environ["PATH"]}
    if version == 4:
        if not shutil.which("mpirun"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's openmpi-bin")
        return env
    prefix = _from_conda(".venv-openmpi5", "Open MPI 5")
    path = f"{prefix}/bin:{env['PATH']}"
    return {**env, "PATH": path, "MPI4PY_LIBMPI": f"{prefix}/lib/libmpi.so.40"}


def compiled(source, env):
    """Not with Open MPI 5's wrapper alone, which wants conda-forge's own compiler."""
    argv = ["mpicc", source, "-o", "program"]
    subprocess.run(argv, check=True, env={**os.environ, **env, "OMPI_CC": "cc"})
    return "./program"


def python_27():
    return _from_conda(".venv-python27", "Python 2.7") / "bin/python"


def tensorflow_python():
    if not (ROOT / ".venv-tensorflow/installed").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs `make engines`")
    return ROOT / ".venv-tensorflow/bin/python"


def mpi_processes(session):
    """mpirun, its daemons and its stubs, below a local session's agents."""
    found = []
    for agent in session.nodes().pid:
        for process in psutil.Process(int(agent)).children(recursive=True):
            try:
                if any(Path(word).name in MPI_PROCESSES for word in process.cmdline()):
                    found.append(process)
            except psutil.Error:
                continue
    return found


def _from_conda(folder, what):
    if not (ROOT / folder / "installed").exists():
        pytest.skip(f"needs {what}, which `make engines` installs where micromamba is on PATH")
    return ROOT / folder
