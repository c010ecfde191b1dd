"""A Ray cluster on the session's nodes, and jobs that are its drivers."""

from clustersession.model.registry import Runtime

PLUGIN = Runtime(__name__, libraries=("ray",))
