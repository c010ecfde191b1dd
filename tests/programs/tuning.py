"""Unchanged Ray programs: tuning.py ddp|pbt STORAGE."""

import json
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

import ray
from ray import tune

CPUS = 2  # of each training worker


def ddp_worker(config):
    import torch
    from ray import train

    model = train.torch.prepare_model(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    x = torch.tensor([[1.0 + torch.distributed.get_rank()]])
    for _ in range(20):
        optimizer.zero_grad()
        (loss := (model(x) - 2 * x).square().mean()).backward()
        optimizer.step()
    place = {"host": socket.gethostname(), "weight": model.module.weight.item(), **config}
    print("trained", json.dumps(place))
    while not Path(config["storage"]).with_name("go").exists():
        time.sleep(0.05)
    train.report({"loss": loss.item()})


def ddp_trial(config):
    from ray import train
    from ray.train.torch import TorchTrainer

    TorchTrainer(
        ddp_worker,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": CPUS}),
        run_config=train.RunConfig(name=f"lr-{config['lr']}", storage_path=config["storage"]),
    ).fit()


def pbt_trial(config):
    """It climbs until it is told that enough nodes have been killed."""
    state = {"step": 0, "score": 0.0}
    if checkpoint := tune.get_checkpoint():
        state = json.loads(Path(checkpoint.path, "state").read_text())
    while state["step"] < 8 or not os.path.exists(config["enough"]):
        time.sleep(0.3)
        state = {"step": state["step"] + 1, "score": state["score"] + config["lr"]}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state").write_text(json.dumps(state))
            tune.report(state, checkpoint=tune.Checkpoint.from_directory(folder))
        print("climbed to", state["step"])


def main(kind, storage):
    ray.init(address="auto")
    config = {"lr": tune.grid_search([0.01, 0.05]), "storage": storage}
    trial, options, failures = ddp_trial, {}, 0
    if kind == "pbt":
        trial, failures = tune.with_resources(pbt_trial, {"CPU": 3}), -1
        config = {"lr": tune.grid_search([0.01, 0.05, 0.1]), "enough": os.path.abspath("enough")}
        options["scheduler"] = tune.schedulers.PopulationBasedTraining(
            time_attr="step",
            metric="score",
            mode="max",
            perturbation_interval=6,
            hyperparam_mutations={"lr": tune.uniform(0.01, 0.1)},
        )
    results = tune.Tuner(
        trial,
        param_space=config,
        tune_config=tune.TuneConfig(**options),
        run_config=tune.RunConfig(
            storage_path=storage, failure_config=tune.FailureConfig(failures), verbose=0
        ),
    ).fit()
    print("finished", results.num_terminated, "of", len(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
