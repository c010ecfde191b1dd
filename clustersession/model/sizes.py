"""Amounts of memory or disk, as people write them."""

import re

from clustersession.model.errors import BadInput

MIB = 1 << 20
_SIZE = re.compile(r"(\d{1,30}(?:\.\d+)?)\s*(?:([kmgt])i?b?)?")


def size_in_bytes(value: object, what: str, bare_unit: int = 1) -> int:
    """Read `64G`, `64GB` or `64 GiB`, which are all the same, or a number of `bare_unit`s."""
    found = _SIZE.fullmatch(str(value).strip().lower())
    if found is None:
        raise BadInput(f"{what} must be a size such as '500M' or '64G', not {value!r}.")
    unit = 1024 ** (1 + "kmgt".index(found[2])) if found[2] else bare_unit
    return int(float(found[1]) * unit)


def size_in_words(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}" if size < 10 else f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
