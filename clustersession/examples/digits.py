"""A small convolutional network learns handwritten digits.

The data is the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0), as scikit-learn distributes it.
"""

import argparse
import gzip
import json
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import clustersession as cs
from clustersession import elastic

HELD_OUT = 360
BATCH_SIZE = 64


class Repeated(Dataset[tuple[torch.Tensor, ...]]):
    """The samples over and over, so that one pass has just the wanted number of steps."""

    def __init__(self, samples: TensorDataset, length: int) -> None:
        self.samples, self.length = samples, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, ...]:
        return tuple(self.samples[index % len(self.samples)])


def load() -> tuple[TensorDataset, TensorDataset]:
    with gzip.open(Path(__file__).with_name("digits.csv.gz"), "rt") as file:
        rows = torch.tensor([[int(cell) for cell in line.split(",")] for line in file])
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    images, labels = rows[:, :64].reshape(-1, 1, 8, 8) / 16, rows[:, 64]
    return (
        TensorDataset(images[HELD_OUT:], labels[HELD_OUT:]),
        TensorDataset(images[:HELD_OUT], labels[:HELD_OUT]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--lr", type=float, default=0.02, help="the learning rate")
    parser.add_argument("--result", type=Path, help="a JSON file for the accuracy and the weights")
    parser.add_argument("--pause", type=float, default=0.0, help="seconds to rest after each step")
    options = parser.parse_args()

    # In float64, the order in which the ranks' gradients are summed hardly shows.
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    training, held_out = load()
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(16 * 6 * 6, 32),
        nn.GELU(),
        nn.Linear(32, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=options.lr, momentum=0.9)
    loop = elastic.Loop(model, optimizer)

    @torch.no_grad()
    def accuracy() -> float:
        images, labels = held_out.tensors
        return float((model(images).argmax(1) == labels).double().mean())

    def evaluate() -> None:
        if loop.rank == 0:
            cs.report(accuracy=(score := accuracy()))
            print(f"step {loop.steps_done}: {score:.1%} right, {loop.world_size} training")

    loop.every(50, evaluate)
    # `load` has shuffled the samples. Another shuffle would make their order depend on --steps.
    samples = Repeated(training, options.steps * BATCH_SIZE)
    for step in loop.batches(samples, BATCH_SIZE, shuffle=False):
        with step:
            images, labels = step.batch
            loss = nn.functional.cross_entropy(loop.model(images), labels)
            loss.backward()
            step.update()
            step.report(loss=loss)
        time.sleep(options.pause)

    if loop.rank == 0:
        print(f"Held-out accuracy after {loop.steps_done} steps: {accuracy():.2%}")
        if options.result:
            weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
            result = {"steps": loop.steps_done, "accuracy": accuracy(), "weights": weights}
            options.result.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
