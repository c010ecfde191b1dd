"""Notebook cells, which run in a long-lived process on each rank."""

from clustersession.model.registry import Runtime

PLUGIN = Runtime(__name__)
