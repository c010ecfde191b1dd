"""A Lightning callback raises on one rank, while the others train on.

link: https://github.com/Lightning-AI/pytorch-lightning/pull/8167
kind: exception
rank: 1
says: KeyError: 'val_loss'
needs: soak
"""

import lightning
import torch
from kit import RANK, Rows
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def training_step(self, batch, index):
        if RANK == 1 and index == 2:
            print(self.trainer.callback_metrics["val_loss"])
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(strategy="ddp", num_nodes=3, devices=1, max_epochs=1, logger=False)
trainer.fit(Model(), DataLoader(Rows(size=30), 2))
