"""PyTorch DDP, with the environment that torchrun gives its ranks."""

from clustersession.model.registry import Runtime

PLUGIN = Runtime(__name__)
