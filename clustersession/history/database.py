"""The session's SQLite file. One process writes it, so it needs no locks or shared memory."""

import sqlite3
from pathlib import Path

from clustersession.history.sessions import FORMAT

_SCHEMA = f"""
PRAGMA user_version = {FORMAT};
CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY, frame BLOB);
CREATE TABLE IF NOT EXISTS commands (id TEXT PRIMARY KEY, answer INTEGER);
CREATE TABLE IF NOT EXISTS cursors (agent TEXT PRIMARY KEY, batch INTEGER);
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY, time REAL, kind TEXT, node TEXT, message TEXT, job INTEGER);
CREATE TABLE IF NOT EXISTS metrics (
    id INTEGER PRIMARY KEY, time REAL, job INTEGER, attempt INTEGER, node TEXT, rank INTEGER,
    cpu_percent REAL, rss_bytes INTEGER,
    gpu_percent REAL, gpu_memory_bytes INTEGER, gpu_memory_scope TEXT, role TEXT, pid INTEGER);
CREATE TABLE IF NOT EXISTS reports (
    id INTEGER PRIMARY KEY, time REAL, job INTEGER, attempt INTEGER, step INTEGER, rank INTEGER,
    world_size INTEGER, reported TEXT);
CREATE TABLE IF NOT EXISTS chunks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL, job INTEGER, attempt INTEGER, rank INTEGER,
    node TEXT, stream TEXT, segment INTEGER, offset INTEGER, size INTEGER, role TEXT, pid INTEGER);
CREATE TABLE IF NOT EXISTS cells (number INTEGER PRIMARY KEY, replayed INTEGER, frame BLOB);
CREATE TABLE IF NOT EXISTS trends (time REAL PRIMARY KEY, job INTEGER, point TEXT);
CREATE INDEX IF NOT EXISTS trends_by_job ON trends (job, time);
CREATE INDEX IF NOT EXISTS metrics_by_job ON metrics (job);
CREATE INDEX IF NOT EXISTS reports_by_job ON reports (job);
CREATE INDEX IF NOT EXISTS chunks_by_job ON chunks (job);
"""


def open_for_writing(folder: Path) -> sqlite3.Connection:
    database = sqlite3.connect(f"{_uri(folder)}?vfs=unix-none", uri=True)
    # In exclusive mode the write-ahead log's index stays in this process's own memory.
    database.executescript(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
    )
    database.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
    return database


def close_for_good(database: sqlite3.Connection) -> None:
    """Leave one plain file, which any SQLite can read."""
    database.execute("PRAGMA journal_mode = DELETE")
    database.close()


def open_for_reading(folder: Path) -> sqlite3.Connection:
    """Only for a session that has ended."""
    database = sqlite3.connect(f"{_uri(folder)}?vfs=unix-none&mode=ro", uri=True)
    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # a full disk can leave the log unmerged
    return database


def _uri(folder: Path) -> str:
    return (folder / "history.sqlite").as_uri()
