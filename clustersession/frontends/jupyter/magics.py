"""`%cluster` has the command line's verbs, and `%%cluster` runs a cell on the ranks."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import click
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import needs_local_scope, no_var_expand

from clustersession.frontends.cli.frontend import frontend
from clustersession.frontends.jupyter.arguments import python_words, shell_words
from clustersession.frontends.jupyter.completion import matcher
from clustersession.frontends.jupyter.notebook import Notebook
from clustersession.frontends.verbs import VerbGroup, verbs_in
from clustersession.model.errors import BadInput, ClusterError
from clustersession.model.words import suggestion

_HELP: dict[str, Any] = {"help_option_names": ["-h", "--help"]}
_TAKE_PYTHON = ("pull", "eval")
_STOPPED_FOLLOWING = "Stopped following. Nothing was cancelled."


@click.group(cls=VerbGroup, place="notebook")
def verbs() -> None:
    """Get nodes, train on them, and kill, restart or rescale them while training runs.

    `s = %cluster up` gives Python the session. `%%cluster` runs a cell on all ranks.
    """


def load(shell: InteractiveShell) -> None:
    notebook, names, cell = Notebook(shell), verbs.list_commands(), next(verbs_in("cell magic"))

    def default_session() -> str | None:
        is_named = click.get_current_context().params.get("named")
        return None if isinstance(is_named, str) else notebook.own_name()

    @needs_local_scope
    @no_var_expand
    def line_magic(line: str, local_ns: dict[str, object]) -> object:
        with _plain_errors():
            arguments = _arguments(line, {**shell.user_ns, **local_ns})
            if arguments[:1] in ([], ["help"]):
                arguments = [*arguments[1:2], "--help"]
            if arguments[0] not in names and not arguments[0].startswith("-"):
                hint = suggestion(arguments[0], names)
                raise BadInput(f"There is no verb {arguments[0]!r}{hint} `%cluster` lists them.")
            defaults = {verb: {"name": default_session} for verb in names if verb != "up"}
            return _invoke(notebook, verbs, "%cluster", arguments, default_map=defaults)

    def cell_magic(line: str, source: str) -> object:
        with _plain_errors():
            return _invoke(notebook, cell, "%%cluster", shell_words(line, {}), obj=source)

    magics: dict[Any, tuple[Any, click.Command, str]] = {
        "line": (line_magic, verbs, "%cluster"),
        "cell": (cell_magic, cell, "%%cluster"),
    }
    for kind, (magic, command, name) in magics.items():
        magic.__doc__ = command.get_help(click.Context(command, info_name=name))
        shell.register_magic_function(magic, kind, "cluster")
    shell.Completer.custom_matchers.append(matcher(notebook, verbs, cell))


def _arguments(line: str, variables: dict[str, object]) -> list[str]:
    verb, rest, *_ = *line.split(maxsplit=1), "", ""
    if verb in _TAKE_PYTHON and (command := verbs.get_command(None, verb)):
        return [verb, *python_words(rest, command, variables)]
    return shell_words(line, variables)


def _invoke(
    notebook: Notebook, command: click.Command, name: str, arguments: list[str], **settings: Any
) -> object:
    def call() -> None:
        frontend.set(notebook)
        try:
            with command.make_context(name, arguments, **_HELP, **settings) as context:
                command.invoke(context)
        except click.exceptions.Exit as ending:
            if ending.exit_code:
                raise ClusterError(f"The command exited with status {ending.exit_code}.") from None

    try:
        contextvars.copy_context().run(call)
    except KeyboardInterrupt as interrupt:
        # A verb that has its result only goes on watching. The interrupt still ends a Run All.
        if notebook.result is not None and arguments[:1] in (["attach"], ["run"], ["sweep"]):
            vars(interrupt)["_render_traceback_"] = _STOPPED_FOLLOWING.splitlines
        raise
    finally:
        result, notebook.result = notebook.result, None
    return result


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """The person sees what went wrong, or the rank's traceback, and never one of ours."""
    try:
        yield
    except click.UsageError as error:
        more = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        raise UsageError(error.format_message() + more) from None
    except BadInput as error:
        raise UsageError(str(error)) from None
    except (ClusterError, KeyboardInterrupt) as error:
        text = f"\x1b[31m{type(error).__name__}\x1b[0m{': ' if str(error) else ''}{error}"
        vars(error).setdefault("_render_traceback_", text.splitlines)
        raise
