"""What of a working folder travels to a host that does not share it."""

import fnmatch
from collections import Counter
from pathlib import Path

from pathspec import GitIgnoreSpec

from clustersession.model import checkpoint_names
from clustersession.model.errors import BadInput
from clustersession.model.sizes import size_in_words
from clustersession.protocol.operations import Entry
from clustersession.transport.remote.files import walk

MOST_FILES = 50_000
_NEVER = (".git", ".hg", "__pycache__", ".ipynb_checkpoints", "node_modules", ".clustersession-*")
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")


def list_workdir(folder: str, limit: int) -> tuple[Entry, ...]:
    root, entries = Path(folder).resolve(), []
    sizes: Counter[str] = Counter()
    total = 0
    for entry in walk(root, ".", _Ignoring(root).skips):
        entries.append(entry)
        sizes[entry.path.partition("/")[0]] += entry.size
        total += entry.size
        if total > limit or len(entries) > MOST_FILES:
            what = size_in_words(limit) if total > limit else f"{MOST_FILES:,} files"
            where = sizes.most_common(1)[0][0] if total > limit else entry.path.partition("/")[0]
            raise BadInput(
                f"{folder} is not shared with the nodes, and is over the limit of {what} for "
                f"copying it there (see {where}). List what they do not need in .gitignore, choose "
                "another workdir=, or raise sync_limit=."
            )
    return tuple(entries)


class _Ignoring:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._top = next((p for p in (root, *root.parents) if (p / ".git").exists()), root)
        self._specs: dict[Path, GitIgnoreSpec] = {}
        if self._is_ignored(root, folder=True):  # a scratch folder inside some repository
            self._top = root

    def skips(self, entry: Entry) -> bool:
        path, folder = self._root / entry.path, entry.kind == "folder"
        if any(fnmatch.fnmatch(path.name, name) for name in (*_NEVER, checkpoint_names.PATTERN)):
            return True
        if folder and any((path / sign).exists() for sign in _ENVIRONMENTS):
            return True
        return self._is_ignored(path, folder)

    def _is_ignored(self, path: Path, folder: bool) -> bool:
        """As in git, the nearest file that has a say decides."""
        for above in path.parents:
            if not above.is_relative_to(self._top):
                break
            name = path.relative_to(above).as_posix() + "/" * folder
            if (verdict := self._spec(above).check_file(name).include) is not None:
                return verdict
        return False

    def _spec(self, folder: Path) -> GitIgnoreSpec:
        if folder not in self._specs:
            files = [folder / ".git/info/exclude", folder / ".gitignore"]
            texts = [f.read_text("utf-8-sig", "surrogateescape") for f in files if f.is_file()]
            self._specs[folder] = GitIgnoreSpec.from_lines("\n".join(texts).splitlines())
        return self._specs[folder]
