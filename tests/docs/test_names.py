"""Every name and flag in the manual exists, and every public one is in the manual."""

import inspect
import re

import click
import pytest

import clustersession as cs
from clustersession.frontends.cli.main import verbs
from tests.docs.checks import check_block, check_inline
from tests.docs.pages import PAGES, ROOT, blocks, inline_code


@pytest.mark.parametrize("page", PAGES)
def test_examples_use_real_names_and_flags(page):
    problems = []
    shown = [block for block in blocks(page) if block.visible and "not checked" not in block.marks]
    examples = [(check_block, block.language, block.source) for block in shown]
    for check, *example in [*examples, *((check_inline, code) for code in inline_code(page))]:
        try:
            check(*example)
        except Exception as error:
            problems.append(f"{example[-1]}\n  -> {error!r}")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("language", "source", "error"),
    [
        ("python", "s.rescale(2)", AssertionError),
        ("python", "print(step.number)", AssertionError),
        ("python", "s.run('train.py', restarts=1)", TypeError),
        ("python", "job.eval()", TypeError),
        ("python", "cs.Slurm(time='soon')", cs.BadInput),
        ("python", "from clustersession import Cluster", ImportError),
        ("sh", "clustersession start", AssertionError),
        ("sh", "clustersession up slurm --queue-name gpu", click.NoSuchOption),
        ("sh", "clustersession scale many", click.BadParameter),
        ("sh", "make manual", AssertionError),
        ("ipython", "%%cluster --everywhere\npass", click.NoSuchOption),
        ("toml", "[profiles.big]\nprovider = 'slurm'\ngpu = 4", cs.BadInput),
    ],
)
def test_a_wrong_example_is_caught(language, source, error):
    with pytest.raises(error):
        check_block(language, source)


def test_the_reference_has_every_export():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    names = [name for name in cs.__all__ if name not in ("aio", "elastic")]
    names += [f"elastic.{name}" for name in cs.elastic.__all__]
    assert set(names) <= set(re.findall(r":: clustersession\.([\w.]+)", pages))


@pytest.mark.parametrize(
    "owner", [cs.aio, cs.aio.Session, cs.aio.Job, cs.elastic.Loop, cs.elastic.Step]
)
def test_docstrings_describe_every_parameter(owner):
    for name, function in inspect.getmembers(owner, inspect.isfunction):
        if not name.startswith("_"):
            described = re.findall(r"^    \**([a-z_]+): ", inspect.getdoc(function), re.MULTILINE)
            taken = inspect.signature(function).parameters.keys() - {"self"}
            assert set(described) == taken, name


def test_the_overview_has_every_verb():
    names = verbs.list_commands(click.Context(verbs))
    assert set(names) <= set(inline_code("docs/reference/cli.md"))


@pytest.mark.parametrize(
    ("guide", "thing"),
    [
        ("ssh", cs.SSH),
        ("ssh", cs.Command),
        ("slurm", cs.Slurm),
        ("kubernetes", cs.Kubernetes),
        ("ec2", cs.EC2),
    ],
)
def test_a_providers_guide_has_every_setting(guide, thing):
    assert set(inspect.signature(thing).parameters) <= set(inline_code(f"docs/guides/{guide}.md"))
