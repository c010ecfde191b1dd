"""python -m tests.protocol writes the TypeScript twin of the pages' messages."""

import dataclasses
import types
import typing
from pathlib import Path

from clustersession.frontends.jupyter.views.messages import FromPage, ToPage

FILE = Path(__file__).parents[1] / "labextension/src/protocol.ts"
PLAIN = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null"}


def typescript():
    tagged, interfaces = {*typing.get_args(FromPage), *typing.get_args(ToPage)}, {}

    def spell(kind):
        origin, args = typing.get_origin(kind), typing.get_args(kind)
        if origin is typing.Literal:
            return " | ".join(f'"{word}"' for word in args)
        if origin in (typing.Union, types.UnionType):
            return " | ".join(map(spell, args))
        if origin is dict:
            return f"Record<string, {spell(args[1])}>"
        if origin is tuple:
            return f"{spell(args[0])}[]" if args[-1] is ... else f"[{', '.join(map(spell, args))}]"
        if dataclasses.is_dataclass(kind):
            tag = [f'  "@": "{kind.__name__}";\n'] * (kind in tagged)
            fields = (f"  {n}: {spell(hint)};\n" for n, hint in typing.get_type_hints(kind).items())
            interfaces[kind] = (
                f"export interface {kind.__name__} {{\n{''.join([*tag, *fields])}}}\n"
            )
            return kind.__name__
        return PLAIN[kind]

    unions = f"export type FromPage = {spell(FromPage)};\nexport type ToPage = {spell(ToPage)};\n"
    header = (
        "// Generated from frontends/jupyter/views/messages.py by `python -m tests.protocol`.\n"
    )
    return "\n".join([header, *interfaces.values(), unions])


if __name__ == "__main__":
    FILE.write_text(typescript())
