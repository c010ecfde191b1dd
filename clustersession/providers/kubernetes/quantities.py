"""Amounts of CPU and memory, as users give them and as Kubernetes writes them."""

import re
from decimal import Decimal

from clustersession.model.errors import BadInput
from clustersession.model.sizes import MIB, size_in_bytes

_UNITS = {
    "": Decimal(1),
    **{unit: Decimal(1000) ** -power for power, unit in enumerate("mun", 1)},
    **{unit: Decimal(1000) ** power for power, unit in enumerate("kMGTPE", 1)},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)},
}
_LEAST_MEMORY = 64 * MIB


def amount(quantity: str) -> Decimal:
    """Of a quantity that the API server has written."""
    number = quantity.rstrip("munkKMGTPEi")
    return Decimal(number) * _UNITS[quantity[len(number) :]]


def checked_cpus(value: object) -> str:
    text = str(value).strip()
    if not re.fullmatch(r"\d{0,6}\.?\d{1,3}|\d{1,9}m", text) or not amount(text):
        raise BadInput(f"cpus must be a number above 0, such as 8, 0.5 or '500m', not {value!r}.")
    return f"{amount(text).normalize():f}"


def checked_memory(value: object) -> str:
    """As everywhere in clustersession, 64G is 64 GiB. To Kubernetes it would be 7% less."""
    size = size_in_bytes(value, "memory")
    if size < _LEAST_MEMORY:
        raise BadInput(f"memory must be a size of 64M or more, such as '64G', not {value!r}.")
    return f"{size // MIB}Mi"
