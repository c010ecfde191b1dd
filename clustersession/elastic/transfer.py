"""Sends the state from one rank to those that lack it. No pickle is loaded without its seal."""

import pickle
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from clustersession.elastic import waiting
from clustersession.elastic.state import Parts, TrainingState
from clustersession.elastic.supervision import check_group
from clustersession.rank import signatures

_PLACE = "transfer"


def hand_over(state: TrainingState, source: int, receivers: Sequence[int]) -> None:
    """A receiver keeps its own state until the whole of the new one has arrived."""
    rank = dist.get_rank()
    if rank == source and receivers:
        parts = state.take_apart(copy=False)
        header = _header((parts.skeleton, [(t.shape, t.dtype) for t in parts.tensors]))
        _move([*header, *(t.contiguous() for t in parts.tensors)], source, receivers)
    elif rank in receivers:
        skeleton, layouts = _receive(source, receivers)
        tensors = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in layouts]
        _move(tensors, source, receivers)
        state.restore(Parts(skeleton, tensors).assemble())


def broadcast(value: object, source: int) -> Any:
    receivers = [rank for rank in range(dist.get_world_size()) if rank != source]
    if dist.get_rank() != source:
        return _receive(source, receivers)
    _move(_header(value), source, receivers)
    return value


def gather(value: object) -> list[Any]:
    """Every rank's value on rank 0, and nothing on the others."""
    size, own = _header(value)
    sizes = [torch.zeros_like(size) for _ in range(dist.get_world_size())]
    dist.all_gather(sizes, size)
    room = max(map(int, sizes))
    blobs = [bytearray(room) for _ in sizes] if dist.get_rank() == 0 else []
    padded = torch.cat([own, own.new_zeros(room - len(own))])
    dist.gather(padded, [_tensor(blob) for blob in blobs] or None)
    return [_load(blob[: int(size)]) for blob, size in zip(blobs, sizes, strict=False)]


def _header(value: object) -> list[torch.Tensor]:
    blob = bytearray(signatures.signed(pickle.dumps(value), _PLACE))
    return [torch.tensor([len(blob)], device="cpu"), _tensor(blob)]


def _receive(source: int, receivers: Sequence[int]) -> Any:
    size = torch.zeros(1, dtype=torch.int64, device="cpu")
    _move([size], source, receivers)
    blob = bytearray(int(size))
    _move([_tensor(blob)], source, receivers)
    return _load(blob)


def _load(blob: bytearray) -> Any:
    return pickle.loads(signatures.verified(blob, _PLACE))


def _tensor(blob: bytearray) -> torch.Tensor:
    return torch.frombuffer(blob, dtype=torch.uint8)


def _move(tensors: Sequence[torch.Tensor], source: int, receivers: Sequence[int]) -> None:
    # As bytes, since gloo does not know every type.
    pieces = [tensor.reshape(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]
    if len(receivers) == dist.get_world_size() - 1 > 2:
        works = [dist.broadcast(piece, source, async_op=True) for piece in pieces]
    elif dist.get_rank() == source:
        works = [dist.isend(piece, receiver) for piece in pieces for receiver in receivers]
    else:
        works = [dist.irecv(piece, source) for piece in pieces]
    if any(piece.is_cuda for piece in pieces):
        for work in filter(None, works):
            work.wait()
    else:
        waiting.for_any(works, check_group)
