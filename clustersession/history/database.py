"""The session's SQLite file. One process writes it, so it needs no locks or shared memory."""

import sqlite3
from pathlib import Path

from clustersession.history.sessions import FORMAT
from clustersession.model.metrics import LOAD_COLUMNS

_SQL_TYPES = {int: "INTEGER", float: "REAL", str: "TEXT"}
_SCHEMA = f"""
PRAGMA user_version = {FORMAT};
CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY, frame BLOB);
-- A job's view is here once the job has left the scheduler's state.
CREATE TABLE IF NOT EXISTS jobs (id INTEGER PRIMARY KEY, spec TEXT, view TEXT);
CREATE TABLE IF NOT EXISTS job_nodes (
    id INTEGER PRIMARY KEY, job INTEGER, node TEXT, host TEXT, cpus INTEGER, gpus INTEGER,
    UNIQUE (job, node));
CREATE TABLE IF NOT EXISTS commands (id TEXT PRIMARY KEY, answer INTEGER);
CREATE TABLE IF NOT EXISTS cursors (agent TEXT PRIMARY KEY, batch INTEGER);
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY, time REAL, kind TEXT, node TEXT, message TEXT, job INTEGER);
-- It also has a column for each field of Load.
CREATE TABLE IF NOT EXISTS metrics (
    id INTEGER PRIMARY KEY, time REAL, job INTEGER, attempt INTEGER, node TEXT, rank INTEGER,
    role TEXT, pid INTEGER, level INTEGER);
CREATE TABLE IF NOT EXISTS reports (
    id INTEGER PRIMARY KEY, time REAL, job INTEGER, attempt INTEGER, step INTEGER, rank INTEGER,
    world_size INTEGER, reported TEXT, level INTEGER);
-- The charts' points, at every coarseness; see curve_writer.py.
CREATE TABLE IF NOT EXISTS curves (
    job INTEGER, name TEXT, level INTEGER, number INTEGER, time REAL, step INTEGER,
    readings INTEGER, mean REAL, least REAL, most REAL, not_finite INTEGER, spread TEXT,
    PRIMARY KEY (job, name, level, number)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS thinned (name TEXT, job INTEGER);
-- A chunk's id is the position of its end in the logs. One of size 0 marks a gap.
CREATE TABLE IF NOT EXISTS chunks (
    id INTEGER PRIMARY KEY, size INTEGER, time REAL, node TEXT, stream TEXT,
    job INTEGER, attempt INTEGER, rank INTEGER, role TEXT, pid INTEGER);
-- Each job's last chunk that has gone to keep the logs under their cap.
CREATE TABLE IF NOT EXISTS dropped (
    job INTEGER PRIMARY KEY, chunk INTEGER, time REAL, attempt INTEGER);
CREATE TABLE IF NOT EXISTS cells (number INTEGER PRIMARY KEY, replayed INTEGER, frame BLOB);
CREATE INDEX IF NOT EXISTS metrics_by_level ON metrics (level);
CREATE INDEX IF NOT EXISTS reports_by_job ON reports (job);
CREATE INDEX IF NOT EXISTS reports_by_level ON reports (job, level);
CREATE INDEX IF NOT EXISTS chunks_by_job ON chunks (job);
CREATE INDEX IF NOT EXISTS gaps ON chunks (id) WHERE size = 0;
"""


def open_for_writing(folder: Path) -> sqlite3.Connection:
    database = sqlite3.connect(f"{_uri(folder)}?vfs=unix-none", uri=True)
    # In exclusive mode the write-ahead log's index stays in this process's own memory.
    database.executescript(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
        # A short log can be merged in little room, and what cannot be written stays in memory.
        "PRAGMA wal_autocheckpoint = 500; PRAGMA cache_spill = OFF; PRAGMA temp_store = MEMORY;"
        # Or the pages of earlier states would keep the values of `env=`.
        "PRAGMA secure_delete = ON;"
    )
    database.executescript(f"BEGIN; {_SCHEMA} {_missing_load_columns(database)} COMMIT;")
    return database


def _missing_load_columns(database: sqlite3.Connection) -> str:
    """The statements that add them: all to a new history, and later metrics to an older one."""
    present = {row[1] for row in database.execute("PRAGMA table_info(metrics)")}
    return " ".join(
        f'ALTER TABLE metrics ADD COLUMN "{name}" {_SQL_TYPES[kind]};'
        for name, kind in LOAD_COLUMNS.items()
        if name not in present
    )


def close_for_good(database: sqlite3.Connection) -> None:
    """Leave one plain file, which any SQLite can read."""
    database.execute("PRAGMA journal_mode = DELETE")
    database.close()


def open_for_reading(folder: Path) -> sqlite3.Connection:
    """Open the history of a session that has ended."""
    database = sqlite3.connect(f"{_uri(folder)}?vfs=unix-none&mode=ro", uri=True)
    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # a full disk can leave the log unmerged
    return database


def _uri(folder: Path) -> str:
    return (folder / "history.sqlite").as_uri()
