"""An ordinary script for Lightning, in float64, with a variant for each option."""

import csv
import importlib
import itertools

import torch
import torchmetrics
from faults import OPTIONS, OUT, strike, whole
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

pl = importlib.import_module(OPTIONS.get("package", "lightning.pytorch"))
IS_RANDOM = OPTIONS.get("random", False)
REPLICAS = OPTIONS.get("fsdp")
IS_GATHERED = OPTIONS.get("stays_gathered")  # after a forward pass, as a root is by default


def samples(count, seed):
    inputs = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed)).double()
    inputs = inputs.float() if OPTIONS.get("float32") else inputs
    return TensorDataset(inputs, (inputs[:, 0] * inputs[:, 1] > 0).long())


class Stream(IterableDataset):
    def __iter__(self):
        rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return itertools.islice(samples(54, 0), rank, None, size)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        dropout = nn.Dropout(0.2 if IS_RANDOM else 0.0)
        # Under plain FSDP each rank would validate with BatchNorm statistics of its own.
        norm = nn.LayerNorm(8) if REPLICAS else nn.BatchNorm1d(8)
        self.net = nn.Sequential(nn.Linear(5, 8), norm, nn.Tanh(), dropout, nn.Linear(8, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.batches, self.baseline, self.kept = 0, 1.0, []
        self.automatic_optimization = not OPTIONS.get("manual")

    def prepare_data(self):
        pass

    def configure_model(self):
        if REPLICAS and not isinstance(self.net, FSDPModule):
            mesh = self.device_mesh["data_parallel"]
            if REPLICAS > 1:
                shape = (REPLICAS, mesh.size() // REPLICAS)
                mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
            fully_shard(self.net[0].double(), mesh=mesh)
            fully_shard(
                self.net.double(), mesh=mesh, reshard_after_forward=None if IS_GATHERED else True
            )

    def training_step(self, batch, index):
        strike("step", self.global_step)
        inputs, labels = batch
        if OPTIONS.get("defers_sums"):
            self.net.set_requires_gradient_sync(index % 2 == 1 or self.trainer.is_last_batch)
        logits = self.net(inputs + 0.1 * torch.randn_like(inputs) if IS_RANDOM else inputs)
        loss = nn.functional.cross_entropy(logits, labels)
        self.batches += 1
        self.baseline = 0.5 * self.baseline + 0.5 * loss.item()
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        self.log("own_loss", loss, prog_bar=True)
        self.train_accuracy(logits, labels)
        self.log("train_accuracy", self.train_accuracy, on_epoch=True)
        return loss * self.baseline / (1 + 0.01 * self.batches)

    def validation_step(self, batch, index):
        strike("evaluating", self.global_step)
        logits = self.net(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.kept.append(loss)
        self.log("val_loss", loss, sync_dist=True)
        self.log("own_val_loss", loss)
        self.log("accuracy", self.accuracy)

    def on_validation_epoch_end(self):
        self.log("kept_loss", torch.stack(self.kept).mean(), sync_dist=True)
        self.kept.clear()

    def test_step(self, batch, index):
        self.log(
            "test_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True
        )

    def on_train_batch_end(self, *_):
        strike("after step", self.global_step)

    def on_save_checkpoint(self, _):
        strike("saving", self.global_step)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2 * self.trainer.world_size, eps=1e-3)
        if OPTIONS.get("stateless"):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
        if OPTIONS.get("head_only"):
            optimizer = torch.optim.AdamW(self.net[-1].parameters(), 1e-2, eps=1e-3)
        if OPTIONS.get("plateau"):
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer, patience=0, threshold=0.5
            )
            return {
                "optimizer": optimizer,
                "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"},
            }
        steps = self.trainer.estimated_stepping_batches
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


class Average(pl.Callback):
    """A moving average of the weights, which takes their place during validation."""

    def on_fit_start(self, trainer, module):
        self.weights = [parameter.detach().clone() for parameter in module.parameters()]

    def state_dict(self):
        strike("first snapshot", 0)
        return {}

    def on_train_batch_end(self, trainer, module, *_):
        for average, parameter in zip(self.weights, module.parameters(), strict=True):
            average.data.lerp_(parameter.data, 0.3)

    def on_validation_start(self, trainer, module):
        for average, parameter in zip(self.weights, module.parameters(), strict=True):
            if REPLICAS:  # a DTensor's data cannot be replaced
                before = parameter.detach().clone()
                parameter.data.copy_(average)
                average.copy_(before)
            else:
                average.data, parameter.data = parameter.data.clone(), average.data.clone()

    on_validation_end = on_validation_start


def training_loader():
    kind, table = OPTIONS.get("data"), samples(53, 0)
    if kind == "stream":
        return DataLoader(Stream(), 3)
    if kind == "weighted":
        return DataLoader(table, 3, sampler=WeightedRandomSampler(range(1, 54), 54))
    return DataLoader(table, 3, shuffle=True, num_workers=OPTIONS.get("workers", 0))


def fit(model, version, **more):
    checkpoint = pl.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
    callbacks = [checkpoint, pl.callbacks.LearningRateMonitor("step")]
    callbacks += [] if IS_GATHERED else [Average()]
    if patience := OPTIONS.get("patience"):
        callbacks.append(pl.callbacks.EarlyStopping("val_loss", min_delta=1, patience=patience))
    settings = {
        "accelerator": "cpu",
        "devices": 1,
        "num_nodes": 3,
        "precision": "64-true",
        "max_epochs": 8,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        "log_every_n_steps": 1,
        **OPTIONS.get("args", {}),
        **more,
    }
    if REPLICAS:  # it has no 64-true, so the model and the data are in float64 by themselves
        settings["precision"] = "32-true"
        settings["strategy"] = pl.strategies.ModelParallelStrategy(**OPTIONS.get("strategy", {}))
    logger = pl.loggers.CSVLogger(OUT, version=version)
    trainer = pl.Trainer(**settings, logger=logger, callbacks=callbacks)
    validation = DataLoader(samples(16, 1), 2)
    trainer.fit(model, training_loader(), validation, ckpt_path=OPTIONS.get("resume"))
    return trainer, checkpoint


pl.seed_everything(0, workers=True)
model = Classifier()
if OPTIONS.get("saves_part"):
    model.register_state_dict_post_hook(lambda _, saved, *__: saved.__delitem__("net.0.bias"))
trainer, checkpoint = fit(model, None)
if OPTIONS.get("twice"):
    trainer, checkpoint = fit(model, "second", max_epochs=4)
tested = trainer.test(model, DataLoader(samples(10, 2), 2), verbose=False)
weights = whole(model.state_dict())
if trainer.is_global_zero:
    with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
        rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
    result = {
        "weights": weights,
        "logs": [*rows, *tested],
        "steps": trainer.global_step,
        "best": checkpoint.best_model_path.removeprefix(str(OUT.absolute())),
        "files": sorted(str(path.relative_to(OUT)) for path in OUT.glob("**/*.ckpt")),
    }
    torch.save(result, OUT / "result.pt")
