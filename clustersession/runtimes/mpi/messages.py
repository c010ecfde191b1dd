"""What each process of an MPI job is told, and what its agent tells about it."""

from dataclasses import dataclass, field

from clustersession.model.runtime_data import RuntimeData


@dataclass(frozen=True)
class MpiRankConfig(RuntimeData):
    """Start the rank with the variables that mpirun has for it."""


@dataclass(frozen=True)
class MpirunConfig(RuntimeData):
    needed: bool  # a rank is still there, and may be using MPI to write a last checkpoint
    launched: bool = False  # every rank has been started
    versions: dict[str, str] = field(default_factory=dict)  # of Open MPI, by node
    hosts: dict[str, str] = field(default_factory=dict)  # its name for each node with a daemon


@dataclass(frozen=True)
class MpiDaemonConfig(RuntimeData):
    needed: bool


@dataclass(frozen=True)
class MpiStatus(RuntimeData):
    version: str = ""
    commands: dict[str, str] = field(default_factory=dict)  # that mpirun wants run, by node
    dismissed: bool = False  # the rank ended because mpirun had given the attempt up
