"""Sends the state from one rank to those that lack it."""

import pickle
from collections.abc import Sequence

import torch
import torch.distributed as dist

from clustersession.elastic.state import Parts, TrainingState


def hand_over(state: TrainingState, source: int, receivers: Sequence[int]) -> None:
    """A receiver keeps its own state until the whole of the new one has arrived."""
    rank = dist.get_rank()
    if rank == source and receivers:
        parts = state.take_apart(copy=False)
        layout = pickle.dumps((parts.skeleton, [(t.shape, t.dtype) for t in parts.tensors]))
        header = [
            torch.tensor([len(layout)]),
            torch.frombuffer(bytearray(layout), dtype=torch.uint8),
        ]
        _move([*header, *(t.contiguous() for t in parts.tensors)], source, receivers)
    elif rank in receivers:
        size = torch.zeros(1, dtype=torch.int64)
        _move([size], source, receivers)
        received = bytearray(int(size))
        _move([torch.frombuffer(received, dtype=torch.uint8)], source, receivers)
        skeleton, layouts = pickle.loads(received)
        tensors = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in layouts]
        _move(tensors, source, receivers)
        state.restore(Parts(skeleton, tensors).assemble())


def _move(tensors: Sequence[torch.Tensor], source: int, receivers: Sequence[int]) -> None:
    # As bytes, since gloo does not know every type.
    pieces = [tensor.reshape(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]
    if len(receivers) == dist.get_world_size() - 1 > 2:
        works = [dist.broadcast(piece, source, async_op=True) for piece in pieces]
    elif dist.get_rank() == source:
        works = [dist.isend(piece, receiver) for piece in pieces for receiver in receivers]
    else:
        works = [dist.irecv(piece, source) for piece in pieces]
    for work in works:
        assert work is not None
        work.wait()
