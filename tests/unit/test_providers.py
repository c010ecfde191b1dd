"""What all providers share: the polling loop, and options read from a dataclass."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import pytest
from click.testing import CliRunner

import clustersession as cs
from clustersession.frontends.cli.main import verbs
from clustersession.frontends.verbs import up
from clustersession.providers import TransientError, all_providers
from clustersession.providers.options import options_of
from clustersession.providers.polling import Poller


def test_polling_goes_on_after_errors_and_a_waiter_sees_a_later_poll():
    async def check():
        outcomes, errors = [TransientError("busy"), KeyError("a bug"), None, None], []
        entered, may_end = asyncio.Event(), asyncio.Event()

        async def poll():
            entered.set()
            await may_end.wait()
            if error := outcomes.pop(0):
                raise error

        poller = Poller(poll, errors.append, shortest=3600, longest=3600)
        poller.hurry()
        await entered.wait()
        may_end.set()
        await poller.poll_now()  # The poll that is under way does not count.
        assert (len(errors), poller.problem) == (2, "'a bug'")
        await poller.poll_now()
        assert (outcomes, poller.problem) == ([None], None)
        await poller.close()
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(check())


@dataclass
class Cloud:
    size: int | str
    ratio: float
    tier: Literal[1, 2]
    labels: Mapping[str, Any]
    patch: dict | Path | str
    zones: tuple[str, ...]
    count: "int | None"
    client: "NotImported"  # noqa: F821


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("size", "4", 4),
        ("size", "4.5", "4.5"),
        ("ratio", "4.5", 4.5),
        ("tier", "2", 2),
        ("labels", "a=1 'b=x y'", {"a": "1", "b": "x y"}),
        ("labels", ('{"a": {"b": 1}}', "c="), {"a": {"b": 1}, "c": ""}),
        ("patch", "pod.yaml", "pod.yaml"),
        ("zones", ("a b", "c"), ["a b", "c"]),
        ("count", "3", 3),
        ("client", "3", "3"),
    ],
)
def test_typed_text_gets_the_type_of_its_field(name, typed, value):
    assert options_of(Cloud)[name].parse(typed) == value


@pytest.mark.parametrize(("name", "typed"), [("ratio", "much"), ("labels", "a"), ("labels", "{a")])
def test_text_of_the_wrong_form_is_refused_by_name(name, typed):
    with pytest.raises(cs.BadInput, match=f"^{name} "):
        options_of(Cloud)[name].parse(typed)


def test_every_built_in_provider_has_its_name_and_help_for_each_option():
    for provider in all_providers().values():
        assert getattr(cs, provider.__name__) is provider
        assert all(option.info.help for option in options_of(provider).values())
    assert not hasattr(cs, "Pool")


@pytest.mark.parametrize(
    ("line", "provider"),
    [
        ("--gpus 0", lambda: cs.Local(gpus=0)),
        ("--hosts n[1-2] --login far", lambda: cs.SSH(["n1", "n2"], login="far")),
        ("--hosts a --argv {host}", lambda: cs.Command(["{host}"], "a")),
        ("slurm --gpus a100:4 --cpus 2", lambda: cs.Slurm(gpus="a100:4", cpus=2)),
        (
            "-p x -A y -t 30 --renew",
            lambda: cs.Slurm(partition="x", account="y", time=30, renew=True),
        ),
        ("-o --qos=high --option=-x1", lambda: cs.Slurm(options=["--qos=high", "-x1"])),
        (
            "--instance-type g5.xlarge --region us-east-1 --spot --no-public-ip --disk 200G",
            lambda: cs.EC2(
                instance_type="g5.xlarge", region="us-east-1", spot=True, public_ip=False, disk=200
            ),
        ),
    ],
)
def test_the_flags_of_up_choose_and_configure_the_provider(monkeypatch, line, provider):
    async def start(chosen, **arguments):
        raise cs.ClusterError(chosen)

    monkeypatch.setattr(up, "starting", SimpleNamespace(start=start))
    assert CliRunner().invoke(verbs, ["up", *line.split()]).exception.args == (provider(),)
