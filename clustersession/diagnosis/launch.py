"""What only the launcher knows: what it sent, what it gave, and what has changed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from clustersession.model.evidence import AttemptSetup, MissingFile, Software
from clustersession.model.snapshot import Diagnosis
from clustersession.model.specs import JobSpec
from clustersession.model.words import counted

SETTINGS_ADVICE = (
    "Every rank is given RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. Leave them as they are, "
    "and call init_process_group() with the backend alone."
)
_MOST_NAMED = 4


def upload_advice(missing: MissingFile) -> str:
    return f"Send it with `clustersession upload {missing.path}`, or `s.upload()`."


def with_missing_file(diagnosis: Diagnosis, missing: MissingFile) -> Diagnosis:
    kept = f"{missing.path} was not copied to {diagnosis.node}, since {missing.reason}."
    advice = upload_advice(missing)
    if missing.is_in_error:
        kind = "hang" if diagnosis.kind == "hang" else "missing_file"
        summary = f"{kept} {diagnosis.summary}"
        return replace(diagnosis, kind=kind, summary=summary, advice=advice, certainty="certain")
    if diagnosis.kind not in ("exception", "exit"):
        return diagnosis
    summary = f"{diagnosis.summary} The script names a path that the node lacks: {kept}"
    return replace(diagnosis, summary=summary, advice=f"If it needs that: {advice}")


def software_in_words(own: Software, node: str, healthy: Mapping[str, Software]) -> str:
    """How the node differs from one whose rank did not fail in that way."""
    for other, theirs in healthy.items():
        if differences := list(_differences(own, theirs)):
            ours, others = (_few(side) for side in zip(*differences, strict=True))
            return f"{node} has {ours}, where {other} has {others}."
    return ""


def changes_in_words(
    then: tuple[JobSpec, AttemptSetup], now: tuple[JobSpec, AttemptSetup], name: str
) -> str:
    """`name` is that of the job or the attempt that worked."""
    (old_spec, old), (spec, new) = then, now
    sources = dict(old.software.sources)
    edited = [file for file, sum in new.software.sources if sources.get(file, sum) != sum]
    old_env, env = old_spec.program.env, spec.program.env
    variables = sorted(each for each in {*old_env, *env} if old_env.get(each) != env.get(each))
    hosts = [host for host in new.hosts if host not in old.hosts]
    changes = {
        f"{_few(edited)} changed": edited,
        "the arguments changed": old_spec.program.args != spec.program.args,
        "it is given `resume_args`": spec.resume_args and old.attempt == 1 < new.attempt,
        f"{_few(variables)} changed in `env`": variables,  # their values can be secrets
        f"it has {counted(new.ranks, 'rank')}, not {old.ranks}": new.ranks != old.ranks,
        f"it also runs on {_few(hosts)}": hosts and old.hosts,
    }
    found = [change for change, holds in changes.items() if holds]
    found += [f"it has {a}, not {b}" for a, b in _differences(new.software, old.software)]
    return f"Since {name}, which worked: {'; '.join(found)}." if found else ""


def _differences(one: Software, other: Software) -> Iterator[tuple[str, str]]:
    if one.python and other.python and one.python.split()[0] != other.python.split()[0]:
        yield f"Python {one.python}", f"Python {other.python}"
    theirs = dict(other.packages)
    for name, version in one.packages:
        if theirs.get(name, version) != version:
            yield f"{name} {version}", f"{name} {theirs[name]}"


def _few(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
