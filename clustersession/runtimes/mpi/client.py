"""Checks an MPI job before it is submitted."""

import os

from clustersession.client.runtimes import JobRequest
from clustersession.model.errors import BadInput


def check_job(job: JobRequest) -> None:
    first = job.target[0] if isinstance(job.target, list | tuple) and job.target else None
    if os.path.basename(str(first)) in ("mpirun", "mpiexec"):
        raise BadInput(f"Leave out {first} and its options: the runtime starts it for you.")
