"""Our code, and the pure-Python libraries that it needs, as one archive for the nodes."""

import functools
import hashlib
import importlib.util
import io
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = ("cloudpickle", "pathspec", "pynvml")


@dataclass(frozen=True)
class Bundle:
    digest: str
    archive: bytes
    bootstrap: bytes


@functools.cache
def build_bundle() -> Bundle:
    files = dict(_files(_PACKAGE, "."))
    for library in _LIBRARIES:
        spec = importlib.util.find_spec(library)
        if spec and spec.origin:
            origin = Path(spec.origin)
            root = origin.parent if spec.submodule_search_locations else origin
            files.update(_files(root, "_libraries"))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(files.items()):
            # Undated, so that the hash is stable.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
    digest = hashlib.sha256(buffer.getvalue()).hexdigest()[:16]
    return Bundle(digest, buffer.getvalue(), files["clustersession/transport/bootstrap.py"])


def _files(root: Path, under: str) -> Iterator[tuple[str, bytes]]:
    for path in (*root.rglob("*.py"), *root.glob("examples/*.gz")) if root.is_dir() else [root]:
        yield (Path(under) / path.relative_to(root.parent)).as_posix(), path.read_bytes()
