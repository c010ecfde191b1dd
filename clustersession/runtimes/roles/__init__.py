"""One program in named roles, such as parameter servers and workers."""

from clustersession.model.registry import Runtime

PLUGIN = Runtime(__name__)
