"""The attributes of callbacks, modules and trainers, as state that can be rolled back and sent.

Scripts keep counters, best scores and moving averages there, and declare none of them.
"""

import copy
import enum
import functools
import operator
import pickle
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from clustersession.model.debug import log_and_ignore

Key = tuple[str, str]  # the owner's name, and the attribute's

SMALL_ELEMENTS = 1 << 16
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_LONG = 4096  # of a longer list, only what is appended is followed at every step
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_SCALARS = (*_PLAIN, enum.Enum, PurePath, np.generic)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_ABSENT = object()


class AttributeOwner(NamedTuple):
    target: Any
    ignored: Collection[str] = ()
    only: Collection[str] = ()  # if given, no other attribute counts


@dataclass
class _Content:
    """What a mutable value held."""

    mark: Any = None  # a tensor's version, or a list's length
    copied: Any = None


class SavedAttributes:
    """A `thorough` one also copies large tensors, and whatever has a `state_dict`."""

    def __init__(self, owners: dict[str, AttributeOwner], thorough: bool = False) -> None:
        self._owners = owners
        self._values = {name: own_values(owner) for name, owner in owners.items()}
        self._contents = {
            name: _contents_of(values, thorough) for name, values in self._values.items()
        }

    def restore(self, keys: Iterable[Key] | None = None) -> None:
        """In place, since the script has its own references. Files and the like stay open."""
        for owner, name in self.changed() if keys is None else keys:
            own, old = vars(self._owners[owner].target), self._values[owner].get(name, _ABSENT)
            if name in self._contents[owner]:
                _put_back(old, self._contents[owner][name])
            if old is not _ABSENT and (old is not None or is_data(own.get(name))):
                own[name] = old
            elif old is _ABSENT and is_data(own.get(name)):
                own.pop(name, None)

    def restore_all(self) -> None:
        """Also what has been overwritten without a trace."""
        self.restore((owner, name) for owner, values in self._values.items() for name in values)

    def changed(self) -> list[Key]:
        keys: list[Key] = []
        for owner, before in self._values.items():
            contents = self._contents[owner]
            for name, value in own_values(self._owners[owner]).items():
                old = before.get(name, _ABSENT)
                if value is not old:
                    if type(value) not in _PLAIN or type(old) not in _PLAIN or value != old:
                        keys.append((owner, name))
                elif name in contents and _has_changed(value, contents[name]):
                    keys.append((owner, name))
        return keys

    def appended(self, key: Key) -> list[Any] | None:
        """The new items, if that attribute is a list that has only grown."""
        owner, name = key
        value, content = value_of(self._owners, key), self._contents[owner].get(name)
        if content is None or not isinstance(value, list) or value is not self._values[owner][name]:
            return None
        if len(value) < content.mark or not _are_same(value, content.copied or ()):
            return None
        return value[content.mark :]


def value_of(owners: dict[str, AttributeOwner], key: Key) -> Any:
    return vars(owners[key[0]].target).get(key[1])


def with_helpers(
    owners: dict[str, AttributeOwner], shared: Collection[int]
) -> dict[str, AttributeOwner]:
    """Adds the objects of the script's own classes that these hold, such as a running average."""
    found, seen = dict(owners), {*shared, *(id(owner.target) for owner in owners.values())}
    for owner_name, owner in owners.items():
        for name, value in own_values(owner).items():
            is_helper = is_scripts_own(type(value)) and hasattr(value, "__dict__")
            if is_helper and id(value) not in seen and not _is_stateful(value):
                seen.add(id(value))
                found[f"{owner_name}.{name}"] = AttributeOwner(value)
    return found


def is_scripts_own(kind: type) -> bool:
    """Whether the class is neither Python's nor from an installed package."""
    return is_scripts_module(kind.__module__) and not issubclass(kind, enum.Enum)


@functools.cache
def is_scripts_module(name: str) -> bool:
    if name == "__main__":
        return True
    path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or "-packages/"
    is_installed = "-packages/" in path or path.startswith(sysconfig.get_path("stdlib"))
    libraries = ("clustersession", "transformers", "lightning", "pytorch_lightning", "torch")
    return not is_installed and name.partition(".")[0] not in libraries


def is_data(value: Any) -> bool:
    if isinstance(value, (*_SCALARS, np.ndarray, torch.Tensor)):
        return not isinstance(value, nn.Parameter)
    if isinstance(value, dict):
        return all(map(is_data, value)) and all(map(is_data, value.values()))
    return isinstance(value, list | tuple | set | deque) and all(map(is_data, value))


def is_sharded(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"  # whose module is slow to import


def is_small_value(value: Any) -> bool:
    """A number, a small tensor or a random generator, or a few of them together."""
    if isinstance(value, torch.Tensor):
        return value.numel() <= SMALL_ELEMENTS and not is_sharded(value)
    if isinstance(value, np.ndarray):
        return value.size <= SMALL_ELEMENTS
    if isinstance(value, tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return len(value) <= 64 and all(map(is_small_value, items))
    return isinstance(value, (*_SCALARS, *_GENERATORS))


class Export(NamedTuple):
    """An attribute on its way to another process."""

    form: str  # "data", "generator", "state" or "pickle"
    content: Any


def export(value: Any, is_on_receiver: bool = True) -> Export | None:
    """None for what belongs to this process, such as a file or a connection."""
    if isinstance(value, _GENERATORS):
        return Export("generator", pickle.dumps(value))
    if is_data(value):
        return Export("data", value)
    if _is_stateful(value) and is_on_receiver:
        return Export("state", value.state_dict())
    if isinstance(value, nn.Module | list | dict) or is_scripts_own(type(value)):
        with log_and_ignore(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            return Export("pickle", pickle.dumps(value))
    return None


def assign(target: Any, name: str, exported: Export) -> None:
    own, (form, value) = vars(target), exported
    if form == "state":
        own[name].load_state_dict(value)
        return
    value, current = value if form == "data" else pickle.loads(value), own.get(name)
    if type(current) is not type(value):
        own[name] = value
    elif isinstance(current, _GENERATORS):
        _copy_generator(value, current)
    elif isinstance(current, list | dict | set | deque):
        _refill(current, copy.copy(value))
    else:
        own[name] = value


def hard_to_watch(owners: dict[str, AttributeOwner], shared: Collection[int]) -> Iterator[Key]:
    """Tensors can change without a trace, and so can whatever has a `state_dict`."""
    for owner_name, owner in owners.items():
        for name, value in own_values(owner).items():
            if id(value) not in shared and (_is_stateful(value) or _holds_tensors(value)):
                yield owner_name, name


def mapped(value: Any, change: Any) -> Any:
    """A copy of the containers, with `change` applied to each tensor in them."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = mapped(item, change)
        return result
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(mapped(item, change) for item in value))
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change) for item in value)
    return value.copy() if isinstance(value, np.ndarray) else value


def own_values(owner: AttributeOwner) -> dict[str, Any]:
    own: dict[str, Any] = vars(owner.target)
    if owner.only:
        return {name: own[name] for name in owner.only if name in own}
    if not owner.ignored:
        return own.copy()
    return {name: own[name] for name in own.keys() - owner.ignored}


def _is_stateful(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, dict | list | tuple) and value:
        return _holds_tensors(next(iter(value.values() if isinstance(value, dict) else value)))
    return isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter)


def _contents_of(values: dict[Any, Any], thorough: bool) -> dict[Any, _Content]:
    return {
        name: content
        for name, value in values.items()
        if type(value) not in _PLAIN and (content := _content_of(value, thorough))
    }


def _content_of(value: Any, thorough: bool) -> _Content | None:
    if isinstance(value, torch.Tensor):
        # A snapshot brings back a sharded tensor, whose copy would not outlast the attempt's mesh.
        if isinstance(value, nn.Parameter) or value.is_inference() or is_sharded(value):
            return None
        is_copied = thorough or value.numel() <= SMALL_ELEMENTS
        return _Content(value._version, value.detach().clone() if is_copied else None)
    if isinstance(value, list | deque | set):
        return _Content(len(value), list(value) if thorough or len(value) <= _LONG else None)
    if isinstance(value, dict):
        if len(value) > _LONG:
            return None
        inner = _contents_of(value, thorough) if thorough or len(value) <= 64 else {}
        return _Content(inner, dict(value))
    if isinstance(value, np.ndarray):
        return _Content(None, value.copy()) if thorough or value.size <= SMALL_ELEMENTS else None
    if isinstance(value, _GENERATORS):
        return _Content(None, pickle.dumps(value))
    if thorough and _is_stateful(value):
        return _Content(None, mapped(value.state_dict(), lambda t: t.to("cpu", copy=True)))
    return None


def _has_changed(value: Any, content: _Content) -> bool:
    if isinstance(value, torch.Tensor):
        # An update through `.data` leaves the version alone, so a thorough copy always goes back.
        is_thorough = content.copied is not None and value.numel() > SMALL_ELEMENTS
        return is_thorough or bool(value._version != content.mark)
    if isinstance(value, list | deque | set):
        return len(value) != content.mark or not _are_same(value, content.copied or ())
    if isinstance(value, dict):
        if len(value) != len(content.copied):
            return True
        return not _are_same(value.values(), content.copied.values()) or any(
            _has_changed(value[key], inner) for key, inner in content.mark.items()
        )
    if isinstance(value, np.ndarray):
        return bool(value.tobytes() != content.copied.tobytes())
    if isinstance(value, torch.Generator):
        return not torch.equal(value.get_state(), pickle.loads(content.copied).get_state())
    return not isinstance(value, _GENERATORS) or pickle.dumps(value) != content.copied


def _are_same(items: Iterable[Any], others: Iterable[Any]) -> bool:
    return all(map(operator.is_, items, others))


def _put_back(value: Any, content: _Content) -> None:
    if isinstance(value, torch.Tensor):
        if content.copied is not None:
            value.data.copy_(content.copied)
    elif isinstance(value, list) and content.copied is None:
        del value[content.mark :]
    elif isinstance(value, list | deque | set | dict):
        if content.copied is not None:
            _refill(value, content.copied)
        for key, inner in content.mark.items() if isinstance(value, dict) else ():
            _put_back(content.copied[key], inner)
    elif isinstance(value, np.ndarray):
        value[...] = content.copied
    elif isinstance(value, _GENERATORS):
        _copy_generator(pickle.loads(content.copied), value)
    else:
        value.load_state_dict(content.copied)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(items)
    else:
        container.extend(items)


def _copy_generator(source: Any, target: Any) -> None:
    if isinstance(target, random.Random):
        target.setstate(source.getstate())
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = source.bit_generator.state
    else:
        target.set_state(source.get_state())


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)
