"""It would notice a watcher: in a subclass, in a mode, by a weak reference and by pickle."""

import os
import pickle
import weakref

import torch
from kit import join
from torch.utils._python_dispatch import TorchDispatchMode

seen = []


class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        seen.append(function.__name__)
        return super().__torch_function__(function, types, args, kwargs or {})


class Counter(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would take seconds to import

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        seen.append(function.__name__)
        return function(*args, **kwargs or {})


join()
weight = torch.nn.Parameter(torch.ones(2))
weight.sum().as_subclass(Logged).backward()
assert seen == ["backward"], seen
loss = weight.sum()
with Counter():
    loss.backward()
assert not any(name.startswith("sum") for name in seen), seen
loss = weight.sum()
loss.backward()
alive = weakref.ref(weight)
del loss, weight
assert alive() is None
assert pickle.loads(pickle.dumps(os._exit)) is os._exit
