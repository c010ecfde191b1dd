"""One sentence on what is wrong with a session just now."""

import math
from dataclasses import dataclass
from typing import Literal

from clustersession.model.snapshot import ENDED, JobView, Snapshot
from clustersession.model.words import length_in_words

_SOON_SECONDS = 600.0


@dataclass(frozen=True)
class Trouble:
    level: Literal["error", "warning"]
    sentence: str


def job_in_focus(snapshot: Snapshot) -> JobView | None:
    """The one that runs, or else the latest."""
    running = next((job for job in snapshot.jobs if job.state not in ENDED), None)
    return running or (snapshot.jobs[-1] if snapshot.jobs else None)


def trouble_of(snapshot: Snapshot, job: JobView | None, now: float) -> Trouble | None:
    if snapshot.problem:
        return Trouble("error", snapshot.problem)
    if job and job.diagnosis and job.state == "failed":
        return Trouble("error", job.diagnosis.summary)
    if trouble := _of_services(snapshot, is_idle=job is None or job.state in ENDED):
        return trouble
    if silent := [node.node for node in snapshot.nodes if node.state == "unreachable"]:
        who = f"{silent[0]} does" if len(silent) == 1 else f"{len(silent)} nodes do"
        return Trouble("warning", f"{who} not answer.")
    for rank in snapshot.ranks:
        for name, value in rank.values.items():
            if "loss" in name.lower() and not math.isfinite(value):
                return Trouble(
                    "error", f"Rank {rank.rank} on {rank.node} reports a {name} of {value}."
                )
    if job and job.state not in ENDED and (sentence := _about_job(job)):
        return Trouble("warning", sentence)
    end = min((node.ends_at for node in snapshot.nodes if node.ends_at), default=None)
    if end and end - now < _SOON_SECONDS:
        return Trouble("warning", f"The allocation ends in {length_in_words(end - now)}.")
    if snapshot.idle_stop_at:
        left = length_in_words(snapshot.idle_stop_at - now)
        return Trouble("warning", f"The session is idle, and stops in {left} unless it is used.")
    return None


def _of_services(snapshot: Snapshot, is_idle: bool) -> Trouble | None:
    for service in snapshot.services:
        if service.state == "failed" and is_idle:
            return Trouble("error", service.reason.partition("\n")[0])
        if service.warning:
            return Trouble("warning", service.warning)
    return None


def _about_job(job: JobView) -> str:
    if job.state in ("recovering", "waiting"):
        cause = f", since {job.disturbed_by}" if job.disturbed_by else ""
        return f"Job {job.id} is {job.state}{cause}. {job.reason}".strip()
    return job.alarm.summary if job.alarm else job.warning
