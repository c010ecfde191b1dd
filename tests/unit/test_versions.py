import subprocess
import sys
from pathlib import Path

import pytest

from clustersession.model.versions import OLDEST, is_too_old
from tests.unit.test_doctor import problems


def test_nodes_are_held_to_the_bounds_that_pip_is():
    root = Path(__file__).parents[2]
    declared = (root / "pyproject.toml").read_text()
    assert f'"torch>={OLDEST["torch"]}"' in declared
    assert f'"ray[default,tune]>={OLDEST["ray"]}"' in declared
    assert f"pytorch>={OLDEST['torch']} " in (root / "environment.yml").read_text()


@pytest.mark.parametrize(
    ("version", "old"),
    [
        ("1.13.1", True),
        ("2.5.1+cu121", True),
        ("2.9.1", True),
        ("2.10.0a0+df5bbc0", False),
        ("2.13.0+cpu", False),
    ],
)
def test_versions_are_compared_as_numbers(version, old):
    assert is_too_old("torch", version) == old


def test_too_old_a_torch_is_named_by_the_doctor_and_by_the_loop():
    assert "has torch 2.5.1 in /bin/python, and cells" in problems(packages={"torch": "2.5.1"})
    script = "import torch; torch.__version__ = '2.5.1'; import clustersession.elastic"
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert b"has torch 2.5.1, and cells and the elastic loop need 2.10 or newer" in ran.stderr
