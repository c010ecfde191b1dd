import pytest

from clustersession.client import sources
from clustersession.client.forkability import is_forkable, is_function_forkable


def forkable(folder, script, **modules):
    for name, text in {"train": script, **modules}.items():
        (folder / f"{name}.py").write_text(text)
    return is_forkable(["train"], sources.collect(str(folder), ["train"]))


@pytest.mark.parametrize(
    "script",
    [
        "import os, numpy\nimport torch\nos.environ['A'] = '1'",
        "import os\nrank = int(os.environ['RANK']) + len(os.environ.get('B', ''))\nimport torch",
        "import sys\nprint(sys.path[0], 'x' in sys.modules)\nimport torch",
        "import argparse\nargs = argparse.ArgumentParser().parse_args()\nfrom torch import nn",
        "def main():\n    import torch\nmain()",
        "import torch\nimport comet_ml",
        "import lightning\nfrom transformers import Trainer",
    ],
)
def test_a_script_that_cannot_tell_is_forked(tmp_path, script):
    assert forkable(tmp_path, script)


@pytest.mark.parametrize(
    "script",
    [
        "import os\nos.environ['OMP_NUM_THREADS'] = '3'\nimport torch",
        "import os as o\no.environ.setdefault('A', '1')\nimport torch",
        "from os import environ\nenviron.update(A='1')\nimport torch",
        "import sys\nsys.path.insert(0, 'vendored')\nimport torch",
        "import os\ndef main():\n    os.putenv('A', '1')\n    import torch\nmain()",
        "import comet_ml\nimport torch",
        "import comet_ml, torch",
        "from site_settings import threads\nimport lightning",
        "try:\n    import comet_ml\nexcept ImportError:\n    pass\nimport torch",
        "def main():\n    import comet_ml\n    import torch\nmain()",
        "from dotenv import load_dotenv\nload_dotenv()\nimport torch",
        "import torch, os\nos.environ['TORCHDYNAMO_DISABLE'] = '1'",
    ],
)
def test_a_script_that_prepares_for_torch_starts_cold(tmp_path, script):
    assert not forkable(tmp_path, script)


def test_the_users_own_modules_count_in_the_order_of_their_import(tmp_path):
    modules = {"settings": "import os\nos.environ['A'] = '1'", "network": "import torch"}
    assert not forkable(tmp_path, "import settings\nimport network", **modules)
    assert forkable(tmp_path, "import network\nimport settings", **modules)


def test_a_library_counts_also_where_the_users_own_module_imports_it(tmp_path):
    script = "try:\n    import tracking\nfinally:\n    pass\nimport torch"
    assert not forkable(tmp_path, script, tracking="import comet_ml")


def test_a_functions_own_imports_count():
    namespace = {}
    exec(
        "def early():\n    import comet_ml, torch\ndef late():\n    import torch, wandb", namespace
    )
    assert not is_function_forkable(namespace["early"])
    assert is_function_forkable(namespace["late"])
