"""Sessions' folders, and which controller owns each.

A folder is `sessions/NAME/NUMBER`. Folders and ownership records appear by an atomic rename or
link, which is safe on a shared home where locks are not.
"""

import json
import os
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from clustersession import __version__
from clustersession.diagnosis.secrets import conceal
from clustersession.host import processes
from clustersession.host.folders import check_ours, private_folder, runtime_folder
from clustersession.model.errors import ClusterError
from clustersession.model.snapshot import Snapshot
from clustersession.model.specs import Capacity, SessionSpec
from clustersession.protocol import codec, frames

FORMAT = 2
_START_BYTES = 1 << 20  # what a new session's history takes before it can set room aside


@dataclass(frozen=True)
class SessionRecord:
    """What a session was started with. It never changes."""

    format: int
    id: str
    created: float
    spec: SessionSpec
    capacity: Capacity | None
    version: str
    protocol: int


@dataclass(frozen=True)
class Owner:
    epoch: int
    host: str
    boot_id: str
    pid: int
    started: float
    socket: str

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def is_alive(self) -> bool:
        """Only the owner's own host can tell."""
        same_boot = self.is_here and self.boot_id == _boot_id()
        return same_boot and processes.is_running(self.pid, self.started)


class SessionFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.controller_log = path / "controller.log"
        self.debug_log = path / "debug.log"
        # Of several with one name, the controller's. Empty while it is to move to the next reached.
        self.login_host = path / "login-host"

    @property
    def is_readable(self) -> bool:
        """A session that is damaged, or from a later version, must not hide the others."""
        try:
            self.record()
        except ClusterError:
            return False
        return True

    def record(self) -> SessionRecord:
        check_ours(self.path)
        data = _read_json(self.path / "session.json")
        if data["format"] > FORMAT:
            raise ClusterError(
                f"{self.path} was written by clustersession {data.get('version')}, in a format "
                f"that this {__version__} cannot read. Upgrade to that version or a later one."
            )
        record: SessionRecord = codec.decode(SessionRecord, data)
        return record

    def final_snapshot(self) -> Snapshot | None:
        """None until the session has ended and its history is closed."""
        path = self.path / "final.json"
        return codec.decode(Snapshot, _read_json(path)) if path.exists() else None

    @property
    def has_ended(self) -> bool:
        return (self.path / "final.json").exists()

    def abandon(self) -> None:
        """Its start was given up. Any controller stops it, also one that is yet to come."""
        (self.path / "abandoned").touch()

    @property
    def is_abandoned(self) -> bool:
        return (self.path / "abandoned").exists()

    def reserve_ending(self) -> None:
        """Set aside the space for the final snapshot, so that a full disk cannot prevent it."""
        (self.path / "final.reserved").write_bytes(bytes(256 << 10))

    def end(self, snapshot: Snapshot) -> None:
        (self.path / "final.reserved").unlink(missing_ok=True)
        self.conceal_env()
        _write_json(self.path / "final.new", snapshot).replace(self.path / "final.json")

    def conceal_env(self) -> None:
        """Only a live session needs the values of `env=`, which may be secrets."""
        if (record := self.record()).spec.env:
            record = replace(record, spec=replace(record.spec, env=conceal(record.spec.env)))
            _write_json(self.path / "session.new", record).replace(self.path / "session.json")

    def service_token(self) -> str:
        """A secret for the runtimes' services to authenticate with."""
        return self.keep_secret("service-token", secrets.token_hex(32)).read_text()

    def keep_secret(self, name: str, secret: str) -> Path:
        """Write it to a private file of that name, unless there is one already."""
        path = self.path / name
        if not path.exists():
            draft = self.path / f"token-{secrets.token_hex(4)}"
            draft.touch(0o600)
            draft.write_text(secret)
            draft.replace(path)
        return path

    def owner(self) -> Owner | None:
        return next(self.owners(), None)

    def owners(self) -> Iterator[Owner]:
        """The latest first."""
        epochs = [int(path.stem.removeprefix("owner-")) for path in self.path.glob("owner-*.json")]
        for epoch in sorted(epochs, reverse=True):
            yield codec.decode(Owner, _read_json(self.owner_path(epoch)))

    def owner_path(self, epoch: int) -> Path:
        return self.path / f"owner-{epoch}.json"

    def claim(self, epoch: int) -> Owner | None:
        """Make this process the controller of that epoch, unless another one was quicker."""
        me = processes.look(os.getpid())
        assert me is not None
        record = self.record()
        address = runtime_folder() / f"{record.id}{'-gateway' if record.spec.login else ''}.sock"
        here = (socket.gethostname(), _boot_id(), me.pid, me.started)
        owner = Owner(epoch, *here, str(address))
        draft = _write_json(self.path / f"claim-{secrets.token_hex(4)}", owner)
        try:
            os.link(draft, self.owner_path(epoch))
        except FileExistsError:
            return None
        finally:
            draft.unlink()
        return owner


def home() -> Path:
    if chosen := os.environ.get("CLUSTERSESSION_HOME"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_state_path("clustersession")


def newest(name: str) -> SessionFolder | None:
    folders = _numbered(home() / "sessions" / name)
    return SessionFolder(folders[-1]) if folders else None


def with_id(name: str, id: str) -> SessionFolder | None:
    parent = home() / "sessions" / Path(name).name
    newest_first = map(SessionFolder, reversed(_numbered(parent)))
    return next((folder for folder in newest_first if folder.record().id == id), None)


def newest_of_each_name() -> list[SessionFolder]:
    names = sorted(path.name for path in (home() / "sessions").glob("*"))
    return [folder for name in names if (folder := newest(name)) and folder.is_readable]


def create(
    spec: SessionSpec, capacity: Capacity | None, after: SessionFolder | None
) -> SessionFolder | None:
    """The next session of that name, or None if another process has just made it."""
    record = SessionRecord(
        FORMAT, secrets.token_hex(5), time.time(), spec, capacity, __version__, frames.VERSION
    )
    parent = home() / "sessions" / spec.name
    draft, path = (
        parent / f"new-{record.id}",
        parent / str(int(after.path.name) + 1 if after else 1),
    )
    try:
        for folder in (parent.parent, parent, draft):
            private_folder(folder)
        _check_room(draft)
        _write_json(draft / "session.json", record)
        draft.rename(path)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if path.exists():
            return None
        raise ClusterError(
            f"Cannot keep a session in {home()}: {error.strerror}. `clustersession prune` removes "
            "old sessions, and CLUSTERSESSION_HOME names another folder."
        ) from None
    return SessionFolder(path)


def _check_room(folder: Path) -> None:
    """By writing, since a quota does not show in the disk's free space."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(os.urandom(_START_BYTES))
        file.flush()


def host(state: Path, record: SessionRecord) -> SessionFolder:
    """On a login host: the folder of a session that was started from another machine."""
    path = private_folder(private_folder(state / "hosted") / record.id)
    if not (path / "session.json").exists():
        _write_json(path / "session.new", record).replace(path / "session.json")
    return SessionFolder(path)


def _numbered(parent: Path) -> list[Path]:
    return sorted((p for p in parent.glob("*") if p.name.isdigit()), key=lambda p: int(p.name))


def _boot_id() -> str:
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text().strip() if path.exists() else ""


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ClusterError(f"Cannot read {path}: {error}.") from None


def _write_json(path: Path, value: object) -> Path:
    with path.open("w") as file:
        json.dump(codec.encode(value, []), file)
        file.flush()
        os.fsync(file.fileno())
    return path
