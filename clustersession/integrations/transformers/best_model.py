"""Keeps the best weights in memory where the ranks cannot all see the checkpoint that has them."""

import os
from typing import Any

import torch

from clustersession.integrations import attributes, peers


class BestModel:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.weights: dict[str, torch.Tensor] | None = None

    def after_saving(self) -> None:
        """All ranks call this."""
        trainer, state = self._trainer, self._trainer.state
        if state.best_global_step != state.global_step:
            return
        folder = os.path.join(trainer._get_output_dir(None), f"checkpoint-{state.global_step}")
        sees_it = all(peers.gather(os.path.exists(os.path.join(folder, "trainer_state.json"))))
        state.best_model_checkpoint, self.weights = folder, None
        if trainer.args.load_best_model_at_end and not sees_it:
            frozen = {name for name, p in trainer.model.named_parameters() if not p.requires_grad}
            weights = trainer.model.state_dict().items()
            self.weights = {k: attributes.on_host(v) for k, v in weights if k not in frozen}

    def load(self) -> None:
        """In place of Trainer's own way. It writes the weights again if their node has gone."""
        trainer = self._trainer
        trainer.model.load_state_dict(self.weights, strict=False)
        if peers.gather(not os.path.isdir(trainer.state.best_model_checkpoint))[0]:
            trainer.save_model(trainer.state.best_model_checkpoint, _internal_call=True)
