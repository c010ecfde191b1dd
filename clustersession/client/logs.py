"""Reads stored log lines. Patterns are matched here, so that a slow one cannot stall a session."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from clustersession.client.connection import Connection
from clustersession.model import checks
from clustersession.model.errors import BadInput
from clustersession.model.records import Chunk
from clustersession.wire.requests import LogPage, ReadLogs

Ranks = int | Iterable[int] | None
Nodes = str | Iterable[str] | None
Pattern = str | re.Pattern[str]
_RECENT_LINES = 200


class Line(NamedTuple):
    time: float
    job: int
    attempt: int
    node: str
    rank: int
    stream: str
    text: str
    role: str = ""
    pid: int | None = None  # of a worker of Ray's

    @property
    def author(self) -> str:
        return f"{self.role} pid={self.pid}" if self.pid else self.role or str(self.rank)


class LogReader:
    """Each read goes on where the last one ended."""

    def __init__(
        self,
        connection: Connection,
        job: int | None = None,
        rank: Ranks = None,
        node: Nodes = None,
        grep: Pattern | None = None,
        role: str | None = None,
    ) -> None:
        self._connection, self._role = connection, role
        self._query = ReadLogs(job, rank_numbers(rank), _nodes(node))
        self._pattern = None if grep is None else checks.pattern(grep)
        self.unfinished: list[Line] = []  # as of the last read
        self.skipped = False

    async def read(self) -> list[Line]:
        lines: list[Line] = []
        query = self._query
        while True:
            page: LogPage = await self._connection.read(query)
            query = replace(query, cursor=page.cursor)
            lines += self._lines(page.chunks)
            if not page.more:
                self._query = query  # only now, so that a read that fails loses nothing
                self.unfinished = list(self._lines(page.unfinished))
                return lines

    async def read_recent(self) -> list[Line]:
        """The same, but a reader that is over a page behind skips ahead, and says so."""
        page: LogPage = await self._connection.read(self._query)
        self.skipped = page.more and self._pattern is None
        if self.skipped:
            return await self.read_last(_RECENT_LINES)
        self._query = replace(self._query, cursor=page.cursor)
        self.unfinished = list(self._lines(page.unfinished))
        return list(self._lines(page.chunks))

    async def read_last(self, count: int) -> list[Line]:
        count = checks.whole_number(count, "tail", 0)
        query = replace(self._query, backwards=True, cursor=None)
        page: LogPage = await self._connection.read(query)
        self.unfinished = list(self._lines(page.unfinished))
        self._query = replace(self._query, cursor=page.chunks[0].id if page.chunks else None)
        lines = list(self._lines(page.chunks[::-1]))
        while page.more and len(lines) < count:
            page = await self._connection.read(replace(query, cursor=page.cursor))
            lines[:0] = self._lines(page.chunks[::-1])
        return lines[max(0, len(lines) - count) :]

    async def read_all(self, tail: int | None) -> list[Line]:
        if tail is None:
            return await self.read() + self.unfinished
        lines = await self.read_last(tail) + self.unfinished
        return lines[max(0, len(lines) - tail) :]

    def _lines(self, chunks: Iterable[Chunk]) -> Iterator[Line]:
        pattern, role = self._pattern, self._role
        if role is not None:  # `ps` means all of ps/0, ps/1 and so on
            chunks = (c for c in chunks if role in (c.label.role, c.label.role.partition("/")[0]))
        return (line for line in lines_of(chunks) if pattern is None or pattern.search(line.text))


def lines_of(chunks: Iterable[Chunk]) -> Iterator[Line]:
    for chunk in chunks:
        label = chunk.label
        origin = (chunk.time, label.job, label.attempt, chunk.node, label.rank, chunk.stream)
        for text in chunk.lines.decode(errors="backslashreplace").split("\n")[:-1]:
            yield Line(*origin, text, label.role, label.pid or None)


def rank_numbers(rank: Ranks) -> tuple[int, ...] | None:
    if rank is None:
        return None
    ranks = rank if isinstance(rank, Iterable) and not isinstance(rank, str) else [rank]
    return tuple(checks.whole_number(each, "rank", 0) for each in ranks)


def _nodes(node: Nodes) -> tuple[str, ...] | None:
    if node is None:
        return None
    nodes = tuple(node) if isinstance(node, Iterable) and not isinstance(node, str) else (node,)
    for name in nodes:
        if not isinstance(name, str) or not re.fullmatch(r"node-\d+", name):
            raise BadInput(f"{name!r} is not a node's name, such as 'node-0'.")
    return nodes
