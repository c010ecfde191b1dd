"""Values that travel between a client and its ranks."""

import io
import pickle
from typing import Any, BinaryIO


class _OnTheCpu(pickle.Unpickler):
    """The sender's GPU is not the receiver's, who may have none."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _load_storage
        return super().find_class(module, name)


def load(file: BinaryIO) -> Any:
    return _OnTheCpu(file).load()


def _load_storage(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
