"""Open MPI."""

from clustersession.model.registry import Runtime

PLUGIN = Runtime(__name__)
