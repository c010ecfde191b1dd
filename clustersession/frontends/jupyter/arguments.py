"""Splits a magic's line into a verb's arguments: as a shell would, or else as Python."""

import ast
import re
from collections.abc import Iterator, Mapping

import click
from IPython.utils.text import DollarFormatter

from clustersession.model.errors import BadInput
from clustersession.providers.options import split_words

_STRING = r"""'''.*?'''|\"\"\".*?\"\"\"|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|#.*")
_STRING_OR_SHELL_COMMENT = re.compile(rf"({_STRING})|(?<!\S)#.*")
# Other braces are Python's own.
_STRING_OR_VARIABLE = re.compile(rf"({_STRING})|\$[\w.]+|\{{[A-Za-z_][\w.]*\}}")
_NAMED = re.compile(r"(\w+)\s*=(?!=)\s*")


def shell_words(text: str, variables: Mapping[str, object]) -> list[str]:
    return split_words(_expanded(_STRING_OR_SHELL_COMMENT.sub(r"\1", text), variables))


def python_words(text: str, command: click.Command, variables: Mapping[str, object]) -> list[str]:
    """The options, and then `eval`'s code or each of `pull`'s variables."""
    options, code = _take_options(_STRING_OR_COMMENT.sub(r"\1", text), command)
    words = shell_words(options, variables)
    if command.name == "eval" and re.fullmatch(_STRING, code):
        return [*words, "--", *shell_words(code, variables)]  # quoted, as in a terminal
    code = _STRING_OR_VARIABLE.sub(lambda part: part[1] or _expanded(part[0], variables), code)
    if not code:
        return words
    return [*words, "--", *(_variables(code) if command.name == "pull" else [code])]


def _expanded(text: str, variables: Mapping[str, object]) -> str:
    """IPython's `$name` and `{expression}`. As there, text that cannot be expanded stays."""
    try:
        return str(DollarFormatter().vformat(text, [], dict(variables)))
    except Exception:
        return text


def _take_options(text: str, command: click.Command) -> tuple[str, str]:
    patterns = [
        re.escape(flag) + ("" if option.is_flag else r"[=\s]\s*\S+")
        for option in command.get_params(click.Context(command, help_option_names=["-h", "--help"]))
        if isinstance(option, click.Option)
        for flag in option.opts
    ]
    options = []
    for found in reversed([*re.finditer(rf"(?<!\S)({'|'.join(patterns)})(?!\S)", _masked(text))]):
        options.append(text[found.start() : found.end()])
        text = text[: found.start()] + text[found.end() :]
    return " ".join(reversed(options)), text.strip()


def _masked(text: str) -> str:
    """Of the same length, with underscores for all that is within quotes or brackets."""
    text, before = re.sub(_STRING, lambda string: "_" * len(string[0]), text), ""
    while text != before:
        innermost = r"[(\[{][^()\[\]{}]*[)\]}]"
        text, before = re.sub(innermost, lambda part: "_" * len(part[0]), text), text
    return text


def _variables(text: str) -> Iterator[str]:
    """Each NAME or NAME=EXPRESSION. An expression takes as many words as it can."""
    while text := text.lstrip(", \t"):
        ends = [word.end() for word in re.finditer(r"[^\s,]+", _masked(text))]
        if named := _NAMED.match(text):
            end = _expression_end(text, named.end(), ends)
            yield f"{named[1]}={text[named.end() : end]}"
        elif (word := text[: (end := ends[0])]).startswith("--"):
            raise BadInput(f"pull has no option {word}, or it lacks its value.")
        elif not word.isidentifier():
            whole = word if word[0].isalpha() else "EXPRESSION"
            raise BadInput(f"{word!r} is not a name; give it one, as in `pull x={whole}`.")
        else:
            yield word
        text = text[end:]


def _expression_end(text: str, start: int, ends: list[int]) -> int:
    problem = "it is empty"
    for end in reversed(ends):
        if end > start and not text[end:].lstrip().startswith("="):
            try:
                ast.parse(text[start:end], mode="eval")
            except SyntaxError as error:
                problem = error.msg
            else:
                return end
    raise BadInput(f"{text[start:]!r} is not a Python expression: {problem}.")
