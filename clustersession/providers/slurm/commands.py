"""Slurm's commands, and reading what they print."""

import asyncio
import math
import os
import re
import signal
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass

from clustersession.model.errors import ClusterError, Hopeless
from clustersession.providers import TransientError
from clustersession.providers.hostlists import expand
from clustersession.providers.subprocess_link import SubprocessLink, run_to_end

_COMMAND_SECONDS = 120.0
# As at a logout or a reboot. A site's wrapper in shell reports 128 plus the number.
_SIGNALLED = {status for n in (signal.SIGTERM, signal.SIGHUP) for status in (-n, 128 + n)}
_FORMAT = "%A|%j|%T|%D|%L|%l|%S|%N|%r"
_PASSING = re.compile(
    "Socket timed out|Unable to contact slurm controller|temporarily unavailable|Zero Bytes were"
)
_JOB_ID = re.compile(r"^(\d+)(?:;(\S+))?$|Submitted batch job (\d+)(?: on cluster (\S+))?", re.M)
_TIME = re.compile(r"(?:(\d{1,9})-)?(\d{1,12}(?:\.\d+)?)(?::(\d{1,9}))?(?::(\d{1,9}))?")
_NUMBER = re.compile(r"[0-9]{1,18}")
_GPUS = re.compile(r"\bgpu(?::[^:(,\s]+|:\(null\)){0,3}?:(\d{1,9})(?=[(,\s]|$)")
_OUTER = ("SLURM_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "PMI")
_OUTER_EXACTLY = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES", "TMPDIR")
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_FOR_SCRIPT = ("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "SLURM_CONF", "SLURM_CONF_SERVER")
# Each agent is a step. A job that has had none at four looks in a row was abandoned, and ends.
LOOK_SECONDS = 900
_BATCH_SCRIPT = (
    "idle=0; while [ $idle -lt 4 ]; do sleep {seconds} || exit; idle=$((idle + 1)); "
    "steps=$(squeue --noheader --steps --jobs=$SLURM_JOB_ID --format=%i) || idle=0; "
    'case "$steps" in *.[0-9]*) idle=0; esac; done'
)


@dataclass(frozen=True)
class SlurmJob:
    id: str
    cluster: str
    name: str
    state: str
    nodes: int
    ends_at: float | None
    seconds: float | None
    start: str
    hosts: tuple[str, ...]
    reason: str

    @property
    def handle(self) -> str:
        return f"{self.id};{self.cluster}"


@dataclass(frozen=True)
class HostResources:
    """What a job has on one host. GPUs are None where Slurm does not manage them."""

    cpus: int | None
    gpus: int | None
    memory: int | None = None


def slurm_time(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes // 1440}-{minutes // 60 % 24:02}:{minutes % 60:02}:{rest:02}"


def slurm_seconds(text: str) -> float | None:
    """`M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`."""
    if not (found := _TIME.fullmatch(text)):
        return None
    parts = [float(part) for part in found.groups()[1:] if part is not None]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(p * u for p, u in zip(parts, units, strict=False))


def clean_environment() -> dict[str, str]:
    """Without what a job around us has set, or what would change a command's output."""
    outer = (*_OUTER_EXACTLY, "XDG_RUNTIME_DIR")
    return {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or not (name.startswith(_OUTER) or name in outer)
    }


async def submit(name: str, nodes: int, flags: Sequence[str]) -> str:
    """Returns the cluster that took the job, or nothing for the default one."""
    argv = ["sbatch", "--parsable", *flags, f"--job-name={name}", f"--nodes={nodes}"]
    script = _BATCH_SCRIPT.format(seconds=LOOK_SECONDS)
    # Slurm stores a job's environment. Agents get the whole of ours from srun, which stores none.
    with tempfile.NamedTemporaryFile(prefix="clustersession-") as exported:
        needed = (f"{name}={os.environ[name]}\0" for name in _FOR_SCRIPT if name in os.environ)
        exported.write(os.fsencode("".join(needed)))
        exported.flush()
        argv += [f"--export-file={exported.name}", f"--wrap={script}"]
        status, output, stderr = await _run(argv)
    if status == 0 and (found := _JOB_ID.findall(output.replace("\r", ""))):
        cluster: str = found[-1][1] or found[-1][3]
        return cluster
    if status == 0:  # a site's wrapper, which has its own words
        return ""
    raise _error("Slurm refused the job", stderr or output)


async def list_jobs(cluster: str) -> list[SlurmJob]:
    """All of this user's, in one call."""
    argv = ["squeue", f"--user={os.getuid()}", "--states=all", "--all", "--noheader"]
    output = await _checked([*argv, f"--format={_FORMAT}"], cluster)
    return read_jobs(output, cluster, time.time())


def read_jobs(output: str, cluster: str, now: float) -> list[SlurmJob]:
    jobs = []
    for line in output.splitlines():
        fields = line.strip().split("|")
        if len(fields) >= _FORMAT.count("%") and _NUMBER.fullmatch(fields[0]):
            number, *name, state, nodes, left, limit, start, hosts, reason = fields
            remaining, size = slurm_seconds(left), _NUMBER.match(nodes)
            jobs.append(
                SlurmJob(
                    number,
                    cluster,
                    "|".join(name),
                    state.partition(" ")[0],
                    int(size.group()) if size else 0,
                    None if remaining is None else now + remaining,
                    slurm_seconds(limit),
                    "" if start in ("N/A", "Unknown") else start.replace("T", " "),
                    () if hosts.startswith("(") else tuple(expand(hosts)),
                    reason,
                )
            )
    return jobs


async def shares(job: SlurmJob) -> dict[str, HostResources]:
    details = await _checked(["scontrol", "--details", "show", "job", job.id], job.cluster)
    argv = ["sinfo", "--all", "--noheader", "--Node", f"--nodes={','.join(job.hosts)}"]
    try:
        generic = await _checked([*argv, "--format=%N %G"], job.cluster)
    except Hopeless:  # some sites keep their nodes private
        generic = ""
    return read_shares(
        details, {line.split()[0] for line in generic.splitlines() if "gpu:" in line}
    )


def read_shares(details: str, hosts_with_gpus: set[str]) -> dict[str, HostResources]:
    found = {}
    for hosts, ids, rest in re.findall(r"^[ \t]*Nodes=(\S+) CPU_IDs=(\S+)(.*)", details, re.M):
        gpus = sum(map(int, _GPUS.findall(rest)))
        memory = sum(int(size) << 20 for size in re.findall(r"\bMem=(\d{1,18})\b", rest)) or None
        cpus = len(expand(f"[{ids}]"))
        for host in expand(hosts):
            managed = gpus or host in hosts_with_gpus
            found[host] = HostResources(cpus, gpus if managed else None, memory)
    return found


async def flags_like(job: SlurmJob) -> list[str]:
    return read_flags(await _checked(["scontrol", "--details", "show", "job", job.id], job.cluster))


def read_flags(details: str) -> list[str]:
    """For sbatch, to get more nodes like the first of a running job, for as long."""
    fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S+)", details)))
    gpus = re.search(r"gpu(:[^:(,\s]+)?(?::\(null\))?:(\d+)", fields.get("GRES", ""))
    named = {
        "partition": fields.get("Partition"),
        "account": fields.get("Account"),
        "qos": fields.get("QOS"),
        "time": fields.get("TimeLimit"),
        "constraint": fields.get("Features"),
        "cpus-per-task": len(expand(f"[{fields.get('CPU_IDs', 0)}]")),
        "mem": fields.get("Mem"),
        "gres": gpus and gpus[2] != "0" and f"gpu{gpus[1] or ''}:{gpus[2]}",
    }
    unset = (None, False, "(null)", "0", "UNLIMITED")
    return [f"--{flag}={value}" for flag, value in named.items() if value not in unset]


async def shrink(job: SlurmJob, hosts: Sequence[str]) -> None:
    setting = f"NodeList={','.join(hosts)}"
    await _checked(["scontrol", "update", f"JobId={job.id}", setting], job.cluster)
    for suffix in ("sh", "csh"):  # scontrol leaves these where it runs
        script = f"slurm_job_{job.id}_resize.{suffix}"
        if os.path.exists(script):
            os.unlink(script)


async def cancel(job: SlurmJob) -> None:
    await _checked(["scancel", job.id], job.cluster)


async def open_step(handle: str, host: str, cpus: int | None) -> SubprocessLink:
    """Not in /tmp, from where an empty entry in PYTHONPATH would import anybody's files."""
    job, _, cluster = handle.partition(";")
    argv = [
        *("srun", *_at(cluster), f"--jobid={job}", f"--nodelist={host}", "--nodes=1", "--ntasks=1"),
        *("--overlap", "--export=ALL", f"--cpus-per-task={cpus or 1}", "--cpu-bind=none"),
        *("--unbuffered", "--quiet", "--mpi=none", "--chdir=/", "--job-name=clustersession"),
    ]
    return await SubprocessLink.start([*argv, "sh"], clean_environment())


async def _checked(argv: list[str], cluster: str) -> str:
    status, output, stderr = await _run([argv[0], *_at(cluster), *argv[1:]])
    if status:
        raise _error(f"{argv[0]} failed", stderr or output)
    return output


async def _run(argv: list[str]) -> tuple[int, str, str]:
    try:
        result = await asyncio.wait_for(run_to_end(argv, clean_environment()), _COMMAND_SECONDS)
    except asyncio.TimeoutError:
        raise TransientError(f"{argv[0]} did not answer in {_COMMAND_SECONDS:.0f} s") from None
    if result[0] in _SIGNALLED:
        raise TransientError(f"{argv[0]} was ended by a signal")
    return result


def _error(what: str, said: str) -> ClusterError:
    """The line before the last often names the limit that was met."""
    lines = [re.sub(r"^\w+: (error: )?", "", line) for line in said.splitlines() if line.strip()]
    return (TransientError if _PASSING.search(said) else Hopeless)(
        f"{what}: {'; '.join(lines[-3:])}"
    )


def _at(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []
