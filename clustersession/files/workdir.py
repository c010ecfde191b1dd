"""What of a working folder travels to a host that does not share it."""

import functools
import os
import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from clustersession.files.credentials import is_credential_path
from clustersession.model import checkpoint_names
from clustersession.model.errors import BadInput
from clustersession.model.sizes import size_in_words
from clustersession.protocol.operations import Entry
from clustersession.transport.remote.scanning import walk

MOST_FILES = 50_000
# The names under which `conflicts` keeps other versions of a file.
_OTHER_VERSION = re.compile(r"\.((from|unfinished)-(node-\d+|login)|before-job-\d+)(\.\d+)?($|/)")


@dataclass(frozen=True)
class Workdir:
    entries: dict[str, Entry]
    credentials: list[str]  # that were left out
    unreadable: dict[str, str]


def list_workdir(
    folder: str, limit: int, exempt: Container[str] = (), only_exempt: bool = False
) -> Workdir:
    """The `exempt` paths do not count toward the limit."""
    root, found = os.path.realpath(folder), Workdir({}, [], {})
    ignore_files = _IgnoreFiles(root)

    def skip(path: str, entry: Entry) -> bool:
        if only_exempt and path not in exempt:
            return True
        if not may_travel(path):
            if is_credential_path(path):
                found.credentials.append(path)
            return True
        return ignore_files.ignore(path, entry.kind == "folder")

    sizes: Counter[str] = Counter()
    total = count = 0
    for path, entry in walk(root, ".", True, found.unreadable, skip, with_generated=False):
        found.entries[path] = entry
        if path in exempt or path == ".":
            continue
        top = path.partition("/")[0]
        sizes[top] += entry.size
        total, count = total + entry.size, count + 1
        if total > limit:
            raise _over_limit(folder, size_in_words(limit), sizes.most_common(1)[0][0])
        if count > MOST_FILES:
            raise _over_limit(folder, f"{MOST_FILES:,} files", top)
    del found.entries["."]
    return found


@functools.lru_cache(maxsize=MOST_FILES)
def may_travel(path: str) -> bool:
    return not (is_loop_checkpoint(path) or _OTHER_VERSION.search(path) or is_credential_path(path))


def is_loop_checkpoint(path: str) -> bool:
    """An elastic loop's checkpoint, or its draft. They have their own way to travel."""
    above, _, name = path.rpartition("/")
    if above.endswith(".dcp"):
        name = above.rpartition("/")[2]
    if name.startswith(".job-") and name.endswith(".part"):
        name = name[1:].rsplit(".", 2)[0]
    name = name.removesuffix(checkpoint_names.FROZEN)
    if name.startswith(f"job-{checkpoint_names.FIXED_SIZE}"):
        return False
    return name.startswith("job-") and checkpoint_names.read_name(name) is not None


def ignoring_rule(folder: str, path: str) -> str | None:
    """In words, the rule that keeps this path of the folder from being copied."""
    root, parts = os.path.realpath(folder), path.split("/")
    ignore_files = _IgnoreFiles(root)
    for depth in range(1, len(parts) + 1):
        part = os.path.join(root, *parts[:depth])
        if rule := ignore_files.rule_for(part, os.path.isdir(part)):
            return rule
    return None


def _over_limit(folder: str, limit: str, culprit: str) -> BadInput:
    return BadInput(
        f"{folder} is not shared with the nodes, and is over the limit of {limit} for copying it "
        f"there (see {culprit}). List what they do not need in .gitignore, choose another "
        "workdir=, or raise sync_limit=."
    )


class _Rules:
    """One folder's ignore files. Matching is slow, so each verdict is kept."""

    def __init__(self, text: str) -> None:
        from pathspec import GitIgnoreSpec  # slow to import

        self._spec = GitIgnoreSpec.from_lines(text.splitlines())
        self._verdicts: dict[str, bool | None] = {}

    def ignore(self, path: str) -> bool | None:
        if path not in self._verdicts:
            self._verdicts[path] = self._spec.check_file(path).include
        return self._verdicts[path]

    def pattern_for(self, path: str) -> str:
        pattern = self._spec.patterns[self._spec.check_file(path).index or 0]
        return str(getattr(pattern, "pattern", "")).strip()


_rules_from = functools.lru_cache(maxsize=256)(_Rules)


class _IgnoreFiles:
    def __init__(self, root: str) -> None:
        repository = (p for p in (Path(root), *Path(root).parents) if (p / ".git").exists())
        self._root, self._top = root, str(next(repository, root))
        self._chains: dict[str, list[tuple[str, _Rules]]] = {}
        self._has_rules: dict[str, bool] = {}  # by folder, relative to the root
        if root != self._top and self._ignore(root, is_folder=True):
            self._top, self._chains = root, {}  # a scratch folder inside some repository

    def ignore(self, path: str, is_folder: bool) -> bool:
        folder = path.rpartition("/")[0]
        if folder not in self._has_rules:
            self._has_rules[folder] = bool(self._chain(os.path.normpath(f"{self._root}/{folder}")))
        return self._has_rules[folder] and self._ignore(f"{self._root}/{path}", is_folder)

    def rule_for(self, path: str, is_folder: bool) -> str | None:
        if (found := self._ignoring(path, is_folder)) is None:
            return None
        folder, rules, name = found
        file, pattern = Path(folder, ".gitignore"), rules.pattern_for(name)
        if not _is_readable(file) or pattern not in file.read_text("utf-8", "surrogateescape"):
            file = Path(folder, ".git/info/exclude")
        return f"{os.path.relpath(file, self._root)} has the rule `{pattern}`"

    def _ignore(self, path: str, is_folder: bool) -> bool:
        return self._ignoring(path, is_folder) is not None

    def _ignoring(self, path: str, is_folder: bool) -> tuple[str, _Rules, str] | None:
        """As in git, the nearest file that has a say decides."""
        for folder, rules in self._chain(path.rpartition("/")[0] or "/"):
            name = path[len(folder) :].lstrip("/") + ("/" if is_folder else "")
            if (verdict := rules.ignore(name)) is not None:
                return (folder, rules, name) if verdict else None
        return None

    def _chain(self, folder: str) -> list[tuple[str, _Rules]]:
        if folder not in self._chains:
            files = [Path(folder, ".git/info/exclude"), Path(folder, ".gitignore")]
            texts = [f.read_text("utf-8-sig", "surrogateescape") for f in files if _is_readable(f)]
            own = [(folder, _rules_from("\n".join(texts)))] if texts else []
            is_top = len(folder) <= len(self._top)
            self._chains[folder] = own + ([] if is_top else self._chain(os.path.dirname(folder)))
        return self._chains[folder]


def _is_readable(file: Path) -> bool:
    return os.path.isfile(file) and os.access(file, os.R_OK)
