"""Turns a rank's values and plots into what a notebook displays. It needs no IPython."""

import base64
import contextlib
import io
import json
import pprint
import sys
from collections.abc import Callable, Iterator
from typing import Any

from clustersession.model.display import Shown

_METHODS = {
    "_repr_html_": "text/html",
    "_repr_markdown_": "text/markdown",
    "_repr_latex_": "text/latex",
    "_repr_svg_": "image/svg+xml",
    "_repr_png_": "image/png",
    "_repr_jpeg_": "image/jpeg",
    "_repr_json_": "application/json",
}
_WIDGET = "application/vnd.jupyter.widget-view+json"  # it would need this process as its kernel
_TEXT_CHARACTERS = 100_000

outlets: list[Callable[[Shown], None]] = []  # the last one gets what is displayed


def display(*values: object) -> None:
    """Show values in the notebook, in their richest form."""
    for value in values:
        publish(Shown("display", *_forms(value)))


def publish(shown: Shown) -> None:
    data = {kind: _as_json(form) for kind, form in shown.data.items() if kind != _WIDGET}
    outlets[-1](Shown(shown.action, data, _as_json(shown.metadata), shown.id))


def show_ending(value: object) -> None:
    """A cell's last value, and the figures that it has left open."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    drawn_next = pyplot and _is_figure(value) and pyplot.fignum_exists(getattr(value, "number", -1))
    if value is not None and not drawn_next:
        display(value)
    show_figures()


def show_figures() -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        try:
            display(*map(pyplot.figure, pyplot.get_fignums()))
        finally:
            pyplot.close("all")


def is_captured() -> bool:
    return len(outlets) > 1


@contextlib.contextmanager
def captured() -> Iterator[list[tuple[str, Any]]]:
    """What is printed or displayed meanwhile, each piece with its stream."""
    pieces: list[tuple[str, Any]] = []

    class Stream(io.TextIOBase):
        def __init__(self, name: str) -> None:
            self._name = name

        def write(self, text: str) -> int:
            pieces.append((self._name, text))
            return len(text)

    outlets.append(lambda shown: pieces.append(("shown", shown)))
    try:
        with (
            contextlib.redirect_stdout(Stream("stdout")),
            contextlib.redirect_stderr(Stream("stderr")),
        ):
            yield pieces
    finally:
        outlets.pop()


def _forms(value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    plain = pprint.pformat(value, sort_dicts=False) if type(value) is dict else repr(value)
    cut = len(plain) > _TEXT_CHARACTERS
    data: dict[str, Any] = {"text/plain": f"{plain[:_TEXT_CHARACTERS]} ..." if cut else plain}
    metadata: dict[str, Any] = {}
    if _is_figure(value):
        value.savefig(picture := io.BytesIO(), format="png", bbox_inches="tight")
        return {**data, "image/png": picture.getvalue()}, metadata
    for method, kind in _METHODS.items():
        form, details = _ask(value, method)
        if form is not None:
            data[kind], metadata[kind] = form, details
    bundle, details = _ask(value, "_repr_mimebundle_", include=None, exclude=None)
    return {**data, **(bundle or {})}, {**metadata, **details}


def _ask(value: object, method: str, **options: None) -> tuple[Any, dict[str, Any]]:
    """A form and its metadata. The method is looked up on the type, so that a class has none."""
    answer = getattr(type(value), method, lambda *_, **__: None)(value, **options)
    return answer if isinstance(answer, tuple) else (answer, {})


def _is_figure(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ()))


def _as_json(form: Any) -> Any:
    if isinstance(form, bytes):
        return base64.b64encode(form).decode()
    return form if isinstance(form, str) else json.loads(json.dumps(form, default=str))
