"""The few lines of training that the programs have in common. It is copied beside each."""

import os

import torch

RANK = int(os.environ["RANK"])


def join(**options):
    torch.distributed.init_process_group("gloo", **options)


def replica(model=None, **options):
    if not torch.distributed.is_initialized():
        join()
    model = torch.nn.parallel.DistributedDataParallel(model or torch.nn.Linear(4, 2), **options)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def step(model, optimizer, batch=None):
    loss = model(torch.ones(2, 4) if batch is None else batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


class Rows(torch.utils.data.Dataset):
    """Calls `load` with the index of each row that is read."""

    def __init__(self, load=None, size=8):
        self.load, self.size = load, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.load:
            self.load(index)
        return torch.ones(4)
