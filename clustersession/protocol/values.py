"""Values that travel between a client and its ranks. Tensors arrive on the CPU, since the
sender's GPU is not the receiver's.
"""

import ctypes
import io
import pickle
import sys
from collections.abc import Mapping
from typing import Any, BinaryIO

_LARGE_BYTES = 1 << 20


class _OnTheCpu(pickle.Unpickler):
    moved_modules: Mapping[str, str]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _load_storage
        return super().find_class(self.moved_modules.get(module, module), name)


def load(file: BinaryIO, moved_modules: Mapping[str, str] | None = None) -> Any:
    unpickler = _OnTheCpu(file)
    unpickler.moved_modules = moved_modules or {}
    return unpickler.load()


def reduce_large_tensor(value: Any) -> Any:
    """For a pickler's `reducer_override`. Torch's own way copies the data three times at each end,
    and sends all of a storage for any slice of it.
    """
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or value.layout != torch.strided:
        return None
    unusual = value.is_quantized or value.is_meta or value.is_nested or vars(value)
    if unusual or not value.numel() or value.untyped_storage().nbytes() < _LARGE_BYTES:
        return None
    plain = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
    memory = (ctypes.c_char * plain.nbytes).from_address(plain.data_ptr())
    vars(memory)["owner"] = plain
    layout = (plain.dtype, tuple(plain.shape), value.requires_grad)
    return rebuild_tensor, (pickle.PickleBuffer(memory), *layout)


def rebuild_tensor(data: bytearray, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    """Stored results call this by its name."""
    import torch

    return torch.frombuffer(data, dtype=dtype).view(shape).detach().requires_grad_(requires_grad)


def _load_storage(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
