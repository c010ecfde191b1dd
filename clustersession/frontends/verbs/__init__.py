"""The verbs of the command line and of the magics, each declared once with `@verb`.

A verb is found in any module of this package, and in a runtime's `verbs` module.
"""

import functools
import importlib
import inspect
import logging
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, TypeVar

import click

from clustersession.client.background_loop import run_blocking
from clustersession.model import registry

T = TypeVar("T")
# `clustersession VERB`, `%cluster VERB`, and `%%cluster`, which has just one verb.
Offered = Literal["terminal", "notebook", "cell magic"]

_log = logging.getLogger(__name__)


class Verb(click.Command):
    """A click command whose function may be async, and whose options may depend on plug-ins."""

    def __init__(
        self,
        *args: Any,
        only: Offered | None = None,
        more_options: Callable[["Verb"], Sequence[click.Parameter]] | None = None,
        extensible: bool | str = False,
        **settings: Any,
    ) -> None:
        super().__init__(*args, **settings)
        self.offered = (only,) if only else ("terminal", "notebook")
        self._more_options, self._extensible = more_options, extensible
        self._extensions: list[Extension] | None = None

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        # Plug-ins take time to load, so they are loaded only for the verb that is used.
        if self._extensions is None:
            declared = _declared(Extension, _runtime_modules()) if self._extensible else ()
            extended = self.name if self._extensible is True else self._extensible
            self._extensions = [each for each in declared if each.verb == extended]
            for extension in self._extensions:
                self.params += extension.options
            if self._more_options:
                self.params += self._more_options(self)
        return super().get_params(ctx)

    def invoke(self, ctx: click.Context) -> Any:
        if self._extensible:
            ctx.params["extensions"] = [each.bind(ctx.params) for each in self._extensions or ()]
        result = super().invoke(ctx)
        return run_blocking(result) if inspect.iscoroutine(result) else result


@dataclass(frozen=True)
class Extension:
    """Options that a runtime adds to a verb, and the function that acts on them."""

    verb: str
    options: list[click.Parameter]
    function: Callable[..., Any]

    def bind(self, given: dict[str, Any]) -> Callable[..., Any]:
        """Takes its own options out of those that were given."""
        own = {option.name: given.pop(option.name) for option in self.options if option.name}
        return functools.partial(self.function, **own)


def verb(name: str | None = None, **settings: Any) -> Callable[[Callable[..., Any]], Verb]:
    """Declare a verb, as with `click.command`. It is offered in a terminal and in a notebook.

    `only` names the one place where it is offered. `more_options` returns further options when
    the verb is first used. An `extensible` verb gets the argument `extensions`: the functions
    that runtimes have declared with `extends`, which it must await. With another verb's name
    for `extensible`, it gets that one's.
    """
    return click.command(name, cls=Verb, **settings)


def extends(verb: str) -> Callable[[Callable[..., Any]], Extension]:
    """Add the click options below this decorator to an extensible verb.

    The async function gets its options by name, after these arguments: from `up`, the started
    session and the timeout; from `run`, the arguments for `Session.run`, which it may change.
    """
    return lambda function: Extension(verb, click.command()(function).params, function)


def verbs_in(place: Offered) -> Iterator[Verb]:
    """A generator, so that finding one verb does not import the modules after it."""
    for modules in (_own_modules(), _runtime_modules()):
        yield from (each for each in _declared(Verb, modules) if place in each.offered)


class VerbGroup(click.Group):
    """The verbs that are offered in one place."""

    def __init__(self, *args: Any, place: Offered, **settings: Any) -> None:
        super().__init__(
            *args, context_settings={"help_option_names": ["-h", "--help"]}, **settings
        )
        self._place = place

    def get_command(self, ctx: click.Context | None, cmd_name: str) -> click.Command | None:
        # Those that were passed are kept too, since click suggests one of them for a typo.
        if cmd_name not in self.commands:
            for each in verbs_in(self._place):
                self.commands.setdefault(str(each.name), each)
                if each.name == cmd_name:
                    break
        return self.commands.get(cmd_name)

    def list_commands(self, ctx: click.Context | None = None) -> list[str]:
        return sorted({str(each.name) for each in verbs_in(self._place)})


def _declared(kind: type[T], modules: Iterator[ModuleType]) -> Iterator[T]:
    for module in modules:
        yield from (value for value in vars(module).values() if isinstance(value, kind))


def _own_modules() -> Iterator[ModuleType]:
    for module in pkgutil.iter_modules(__path__):
        yield importlib.import_module(f"{__name__}.{module.name}")


def _runtime_modules() -> Iterator[ModuleType]:
    for name in registry.names("runtimes"):
        try:
            runtime = registry.find_runtime(name)
            if runtime.has("verbs"):
                yield runtime.load("verbs")
        except Exception as error:  # One broken package must not take the other verbs with it.
            _log.warning("The verbs of the runtime %r cannot be loaded: %r", name, error)
