"""Finds what a script has kept for rank 0 alone, such as `is_main = rank == 0`.

A survivor that becomes rank 0 still has the values of its old rank. The code that they guard would
then run on no rank, and that code often saves the model.
"""

import sys
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from clustersession.integrations import attributes, job
from clustersession.integrations.attributes import AttributeOwner

_LARGEST_CONFIG = 256  # entries of a dictionary; a larger one is data
Kind = bool | str  # whether a flag or a count is true, or else the name of the value's type


class RankVariables(NamedTuple):
    """Of one process, when its training begins."""

    of_script: dict[str, Kind]
    of_callbacks: dict[str, Kind]  # what these lack, a new rank 0 gets in another way

    def first_unlike(self, leaders: "RankVariables") -> str:
        """The name of one that rank 0 had and this process lacks, or has the other way round."""
        lacking = (name for name in leaders.of_script if name not in self.of_script)
        own = self.of_script | self.of_callbacks
        opposite = (
            name
            for name, kind in (leaders.of_script | leaders.of_callbacks).items()
            if isinstance(kind, bool) and own.get(name) is (not kind)
        )
        return next(opposite, "") or next(lacking, "")


def find(
    frame: FrameType,
    model: Mapping[str, AttributeOwner],
    callbacks: Mapping[str, AttributeOwner],
) -> RankVariables:
    """`frame` is where the script has called the framework."""
    owned = {id(owner.target) for owner in (*model.values(), *callbacks.values())}
    values = dict(_attributes_of(model))
    for name, value in _variables(frame):
        values[name] = value
        values.update((f"{name}.{key}", each) for key, each in _members(value, owned).items())
    return RankVariables(_kinds(values), _kinds(dict(_attributes_of(callbacks))))


def _variables(innermost: FrameType) -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        if name != "__main__" and attributes.is_scripts_module(name):
            yield from ((f"{name}.{key}", value) for key, value in vars(module).items())
    renewed = {"rank"} if job.is_in_cell() else set()  # a cell's follows each regroup
    frame: FrameType | None = innermost
    while frame:
        if frame is innermost or attributes.is_scripts_module(frame.f_globals.get("__name__", "")):
            shared = {k: v for k, v in frame.f_globals.items() if k not in renewed}
            yield from (
                shared | ({} if frame.f_locals is frame.f_globals else frame.f_locals)
            ).items()
        frame = frame.f_back


def _members(value: Any, owned: Collection[int]) -> Mapping[Any, Any]:
    if type(value) is dict and len(value) <= _LARGEST_CONFIG:
        return {key: each for key, each in value.items() if isinstance(key, str)}
    kind = type(value)
    is_config = issubclass(kind, Namespace | SimpleNamespace) or attributes.is_scripts_own(kind)
    return getattr(value, "__dict__", {}) if is_config and id(value) not in owned else {}


def _attributes_of(owners: Mapping[str, AttributeOwner]) -> Iterator[tuple[str, Any]]:
    for name, owner in owners.items():
        for key, value in attributes.own_values(owner).items():
            yield f"{name.rstrip('.')}.{key}", value


def _kinds(values: Mapping[str, Any]) -> dict[str, Kind]:
    return {
        name: bool(value) if type(value) in (bool, int) else type(value).__name__
        for name, value in values.items()
        if value is not None and not name.startswith("__") and ".__" not in name
    }
