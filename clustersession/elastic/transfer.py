"""Sends the state from one rank to those that lack it. Every pickle is signed and verified."""

import logging
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from clustersession.elastic import checked_collectives, frozen, nccl, waiting
from clustersession.elastic.fingerprints import as_bytes
from clustersession.elastic.group import Group
from clustersession.elastic.state import PackedState, TrainingState
from clustersession.rank import signatures

_PURPOSE = "transfer"
_CHUNK_BYTES = 32 << 20
_SMALL_BYTES = 64 << 10

logger = logging.getLogger(__name__)


class _Layout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    over_nccl: bool


def send_state(
    group: Group,
    state: TrainingState,
    source: int,
    receivers: Sequence[int],
    has_frozen: bool = True,
) -> None:
    """All ranks call this. A receiver keeps its own state until all of the new one has arrived.

    `has_frozen` says whether the source may have frozen weights, which a receiver may not need.
    """
    rank = group.seat.rank
    # An NCCL broadcast needs every rank. Sends would need new communicators, made on the spot.
    participants = _others(group, source) if group.uses_nccl else receivers
    if not receivers:
        return
    omitted = _frozen_in_common(group, state, [source, *receivers]) if has_frozen else set()
    if rank != source and rank not in participants:
        return
    tensors: list[torch.Tensor] = []
    if rank == source:
        packed = state.pack(omitted)
        tensors = [tensor.contiguous() for tensor in packed.tensors]
        layouts = [
            _Layout(t.shape, t.dtype, group.uses_nccl and nccl.serves(t.device)) for t in tensors
        ]
        _move(group, _message((packed.skeleton, layouts)), source, participants)
    else:
        skeleton, layouts = _receive(group, source, participants)
        if rank in receivers:
            tensors = _allocate(layouts, group.device)
    if tensors:
        on_host = [t.cpu() for t, it in zip(tensors, layouts, strict=True) if not it.over_nccl]
        _move_together(group, on_host, source, receivers)
    if group.uses_nccl:
        _broadcast_over_nccl(group, layouts, tensors, source)
    if rank in receivers:
        pairs = zip(layouts, tensors, strict=True)
        if any(it.over_nccl and tensor.device != group.device for it, tensor in pairs):
            state.held = False  # all of the new state has arrived, and needs the old one's room
            for optimizer in state.optimizers:
                optimizer.state.clear()
        state.restore(PackedState(skeleton, tensors).unpack())


def broadcast(group: Group, value: object, source: int) -> Any:
    receivers = _others(group, source)
    if group.seat.rank != source:
        return _receive(group, source, receivers)
    _move(group, _message(value), source, receivers)
    return value


def gather(group: Group, value: object) -> list[Any]:
    """Every rank's value on rank 0, and nothing on the others."""
    size, own = _message(value)
    sizes = [torch.zeros_like(size) for _ in range(group.seat.world_size)]
    _wait(group, dist.all_gather(sizes, size, group=group.control, async_op=True))
    longest = max(map(int, sizes))
    buffers = [bytearray(longest) for _ in sizes] if group.seat.rank == 0 else []
    padded = torch.cat([own, own.new_zeros(longest - len(own))])
    targets = [_as_tensor(buffer) for buffer in buffers] or None
    _wait(group, dist.gather(padded, targets, group=group.control, async_op=True))
    return [_load(buffer[: int(size)]) for buffer, size in zip(buffers, sizes, strict=False)]


def _frozen_in_common(group: Group, state: TrainingState, ranks: Sequence[int]) -> set[str]:
    own = frozen.Checksums(frozen.checksums(state.model) if group.seat.rank in ranks else {})
    everyones = group.exchange(own)
    return frozen.in_common([everyones[rank].by_name for rank in ranks])


def _wait(group: Group, work: Any) -> None:
    waiting.for_collectives([work], group.check, group.control)


def _others(group: Group, source: int) -> list[int]:
    return [rank for rank in range(group.seat.world_size) if rank != source]


def _allocate(layouts: Sequence[_Layout], device: torch.device) -> list[torch.Tensor]:
    """Room for the new state beside the old: on the GPU if it fits there, else on the host."""
    try:
        tensors = [
            torch.empty(it.shape, dtype=it.dtype, device=device if it.over_nccl else "cpu")
            for it in layouts
        ]
    except torch.OutOfMemoryError:
        logger.debug("The GPU has no room for a second copy of the state, so the host holds it.")
        tensors = [torch.empty(it.shape, dtype=it.dtype, device="cpu") for it in layouts]
    return tensors


def _broadcast_over_nccl(
    group: Group, layouts: Sequence[_Layout], tensors: Sequence[torch.Tensor], source: int
) -> None:
    """A rank without `tensors` takes part, and drops what it gets."""
    with checked_collectives.suspended():
        for index, layout in enumerate(layouts):
            if not layout.over_nccl:
                continue
            size = layout.shape.numel() * layout.dtype.itemsize
            for start in range(0, size, _CHUNK_BYTES):
                end = min(start + _CHUNK_BYTES, size)
                chunk = as_bytes(tensors[index])[start:end] if tensors else None
                _broadcast_chunk(group, chunk, end - start, source)
    group.confirm()


def _broadcast_chunk(group: Group, chunk: torch.Tensor | None, size: int, source: int) -> None:
    if chunk is not None and (chunk.device == group.device or group.seat.rank == source):
        dist.broadcast(chunk.to(group.device), source)
        return
    scratch = torch.empty(size, dtype=torch.uint8, device=group.device)
    dist.broadcast(scratch, source)
    if chunk is not None:
        chunk.copy_(scratch)


def _message(value: object) -> list[torch.Tensor]:
    """The size of the value's signed pickle, and that pickle."""
    data = bytearray(signatures.signed(pickle.dumps(value), _PURPOSE))
    return [torch.tensor([len(data)], device="cpu"), _as_tensor(data)]


def _receive(group: Group, source: int, receivers: Sequence[int]) -> Any:
    size = torch.zeros(1, dtype=torch.int64, device="cpu")
    _move(group, [size], source, receivers)
    data = bytearray(int(size))
    _move(group, [_as_tensor(data)], source, receivers)
    return _load(data)


def _load(data: bytearray) -> Any:
    return pickle.loads(signatures.verified(data, _PURPOSE))


def _as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _move_together(
    group: Group, tensors: Sequence[torch.Tensor], source: int, receivers: Sequence[int]
) -> None:
    """Each message costs a round trip, so the small tensors share one."""
    small = [as_bytes(tensor) for tensor in tensors if 0 < tensor.nbytes < _SMALL_BYTES]
    large = [tensor for tensor in tensors if tensor.nbytes >= _SMALL_BYTES]
    joined = torch.cat(small) if small else torch.empty(0, device="cpu")
    _move(group, [joined, *large], source, receivers)
    if small and group.seat.rank != source:
        torch.split_with_sizes_copy(joined, [len(each) for each in small], out=small)


def _move(
    group: Group, tensors: Sequence[torch.Tensor], source: int, receivers: Sequence[int]
) -> None:
    """Send tensors on the host from the source into those of the receivers."""
    pieces, control = [as_bytes(tensor) for tensor in tensors if tensor.numel()], group.control
    if len(receivers) == group.seat.world_size - 1 > 2:
        works = [dist.broadcast(piece, source, control, async_op=True) for piece in pieces]
    elif group.seat.rank == source:
        works = [dist.isend(piece, rank, control) for piece in pieces for rank in receivers]
    else:
        works = [dist.irecv(piece, source, control) for piece in pieces]
    waiting.for_any(works, group.check, control)
