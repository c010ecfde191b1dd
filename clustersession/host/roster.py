"""A node's roster lists the roots of its process trees, so that anyone can end them all."""

import os
import shutil
import time
from collections.abc import Iterable

from clustersession.host import processes, trees
from clustersession.host.processes import Process
from clustersession.model.debug import log_and_ignore

_POLL_SECONDS = 0.005
_DEADLINE_SECONDS = 30.0


def write_roster(folder: str, roots: Iterable[Process]) -> None:
    with open(f"{folder}/roster.new", "w") as file:
        file.writelines(f"{root.pid} {root.started}\n" for root in roots)
    os.replace(f"{folder}/roster.new", f"{folder}/roster")


def end_node(folder: str) -> None:
    """End a node from outside. Its folder moves first, so that a late starter finds none."""
    ending = folder if folder.endswith(".ending") else f"{folder}.ending"
    with log_and_ignore(FileNotFoundError):
        os.rename(folder, ending)
    clear_out(ending)


def clear_out(folder: str) -> None:
    """Kill every process of the node but this one, see them gone, and remove its folder."""
    roots, start = _read_roster(folder), time.monotonic()
    while members := _members(roots):
        # A child stays ours after its parent has died and init has adopted it.
        roots.update((member.pid, member.started) for member in members)
        waited = time.monotonic() - start
        if waited > _DEADLINE_SECONDS:
            raise SystemExit(f"process {members[0].pid} does not end, even after SIGKILL")
        trees.kill_all(members, spare_janitors=waited < trees.JANITOR_SECONDS)
        time.sleep(_POLL_SECONDS + waited / 4)
    trees.remove_shared_tensors(roots)
    shutil.rmtree(folder, ignore_errors=True)


def _read_roster(folder: str) -> dict[int, float]:
    try:
        with open(f"{folder}/roster") as file:
            return {int(pid): float(started) for pid, started in map(str.split, file)}
    except FileNotFoundError:
        return {}


def _members(roots: dict[int, float]) -> list[Process]:
    if not roots:
        return []
    everyone = {p.pid: p for p in map(processes.look, processes.all_pids()) if p}
    ours = {
        p for p, started in roots.items() if p not in everyone or everyone[p].started == started
    }
    found = {p.pid: p for p in everyone.values() if p.pid in ours or p.session in ours}
    found.update((p.pid, p) for p in processes.descendants(found, everyone.values()))
    return [p for p in found.values() if not p.zombie and p.pid != os.getpid()]
