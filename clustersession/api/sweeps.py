"""Turns a grid of arguments into one run for each combination."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from clustersession.api.job_specs import LONGEST_NAME, RunOptions, job_name, shortened
from clustersession.client.programs import Target
from clustersession.model import checks
from clustersession.model.errors import BadInput
from clustersession.model.words import suggestion

MOST_JOBS = 1000  # the queue is stored whole at each decision
Grid = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]]


def options_of(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> RunOptions:
    if unknown := given.keys() - defaults.keys():
        name = min(unknown)
        raise BadInput(f"sweep and run have no option {name!r}{suggestion(name, defaults)}")
    return RunOptions(**{**defaults, "nodes": 1, **given})


def runs(target: Target, grid: Grid, base: RunOptions) -> list[tuple[RunOptions, dict[str, Any]]]:
    """Each run's options and, for a function, its keyword arguments."""
    prefix, made = job_name(base.name), []
    for chosen in _combinations(grid):
        labels = (f"{key.lstrip('-').rstrip('=')}={value}" for key, value in chosen.items())
        name = shortened(" ".join(filter(None, [prefix, *labels])), LONGEST_NAME)
        if callable(target):
            made.append((replace(base, name=name), _keywords(target, base.args, chosen)))
        else:
            words = [word for key, value in chosen.items() for word in _words(key, value)]
            args = (*checks.words(base.args, "args"), *words)
            made.append((replace(base, name=name, args=args), {}))
    return made


def _combinations(grid: Grid) -> list[Mapping[str, Any]]:
    combinations: list[Mapping[str, Any]]
    if isinstance(grid, Mapping):
        choices = [_values(key, values) for key, values in grid.items()]
        _check_count(math.prod(map(len, choices)))
        combinations = [dict(zip(grid, row, strict=True)) for row in itertools.product(*choices)]
    elif isinstance(grid, list | tuple) and all(isinstance(each, Mapping) for each in grid):
        _check_count(len(grid))
        combinations = list(grid)
    else:
        example = "{'--lr': [0.1, 0.01]}"
        raise BadInput(f"A grid is a dict such as {example}, or a list of dicts, not {grid!r:.80}.")
    if not combinations or not all(combinations):
        raise BadInput("The grid is empty, so there is nothing to vary.")
    for key in (key for chosen in combinations for key in chosen):
        if not isinstance(key, str) or not key.strip("-=") or key.split() != [key]:
            raise BadInput(f"A grid's key is an argument's name, such as '--lr', not {key!r:.80}.")
    return combinations


def _values(key: str, values: object) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise BadInput(f"The grid needs a list of values for {key}, not {values!r:.80}.")
    if not (listed := list(itertools.islice(values, MOST_JOBS + 1))):
        raise BadInput(f"The grid has no values for {key}.")
    return listed


def _check_count(count: int) -> None:
    if count > MOST_JOBS:
        raise BadInput(f"A sweep can have {MOST_JOBS:,} jobs, and this grid has more combinations.")


def _words(key: str, value: Any) -> tuple[str, ...]:
    if key.endswith("=") or not key.startswith("-"):
        return (f"{key.rstrip('=')}={value}",)
    if value is None or isinstance(value, bool):
        return (key,) if value else ()
    return (key, *map(str, value if isinstance(value, list | tuple) else [value]))


def _keywords(
    function: Callable[..., Any], args: Sequence[Any], chosen: Mapping[str, Any]
) -> dict[str, Any]:
    keywords = {key.strip("-=").replace("-", "_"): value for key, value in chosen.items()}
    try:
        inspect.signature(function).bind(*args, **keywords)
    except TypeError as error:
        name = getattr(function, "__name__", "The function")
        raise BadInput(f"{name} cannot be called with the grid's arguments: {error}.") from None
    except ValueError:  # a builtin, which has no signature
        pass
    return keywords
