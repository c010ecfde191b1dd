"""`%cluster` has the command line's verbs, and `%%cluster` runs a cell on the ranks."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import click
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from clustersession.frontends.cli.frontend import frontend
from clustersession.frontends.jupyter.completion import matcher
from clustersession.frontends.jupyter.notebook import Notebook
from clustersession.frontends.verbs import VerbGroup, verbs_in
from clustersession.model.errors import BadInput, ClusterError
from clustersession.model.words import suggestion
from clustersession.providers.options import split_words

_HELP: dict[str, Any] = {"help_option_names": ["-h", "--help"]}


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

    def line_magic(line: str) -> object:
        with _plain_errors():
            arguments = split_words(line)
            if arguments[:1] in ([], ["help"]):
                arguments = [*arguments[1:2], "--help"]
            if arguments[0] not in names and not arguments[0].startswith("-"):
                hint = suggestion(arguments[0], names)
                raise BadInput(f"There is no verb {arguments[0]!r}{hint} `%cluster` lists them.")
            defaults = {verb: {"name": default_session} for verb in names if verb != "up"}
            return _invoke(notebook, verbs, "%cluster", arguments, default_map=defaults)

    def cell_magic(line: str, source: str) -> object:
        with _plain_errors():
            return _invoke(notebook, cell, "%%cluster", split_words(line), obj=source)

    magics: dict[Any, tuple[Any, click.Command, str]] = {
        "line": (line_magic, verbs, "%cluster"),
        "cell": (cell_magic, cell, "%%cluster"),
    }
    for kind, (magic, command, name) in magics.items():
        magic.__doc__ = command.get_help(click.Context(command, info_name=name))
        shell.register_magic_function(magic, kind, "cluster")
    shell.Completer.custom_matchers.append(matcher(notebook, verbs, cell))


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

    contextvars.copy_context().run(call)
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
        vars(error)["_render_traceback_"] = text.splitlines
        raise
