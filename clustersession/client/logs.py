"""Reads stored log lines. Patterns are matched here, so that a slow one cannot stall a session."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from clustersession.client.connection import Connection
from clustersession.client.literals import required_words
from clustersession.model import checks
from clustersession.model.errors import BadInput
from clustersession.model.orders import NO_RANK
from clustersession.model.records import Chunk
from clustersession.protocol.requests import LogPage, ReadLogs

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
    pid: int | None = None  # of a worker that has no rank of its own

    @property
    def author(self) -> str:
        if self.pid:
            return f"{self.role} pid={self.pid}"
        return self.role or ("all" if self.rank == NO_RANK else str(self.rank))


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
        self._connection = connection
        self._pattern = None if grep is None else checks.pattern(grep)
        words = self._pattern and required_words(self._pattern)
        self._query = ReadLogs(job, rank_numbers(rank), _nodes(node), role=role, words=words)
        self.unfinished: list[Line] = []  # as of the last read
        self.skipped = False
        self.behind = False  # There was more to read than the last page held.
        self._goal = 0

    async def read_page(self) -> list[Line]:
        """Call it again while it is `behind`. That ends even in a flood that outruns the reader."""
        page: LogPage = await self._connection.read(self._query)
        self._goal = self._goal if self.behind else page.newest
        self.behind = page.more and (page.cursor or 0) < self._goal
        return self._take(page)

    async def read_recent(self) -> list[Line]:
        """The new lines. A reader that is over a page behind skips ahead, and sets `skipped`."""
        page: LogPage = await self._connection.read(self._query)
        self.skipped = page.more and bool(page.chunks) and self._pattern is None
        return await self.read_last(_RECENT_LINES) if self.skipped else self._take(page)

    async def read_last(self, count: int) -> list[Line]:
        count = checks.whole_number(count, "tail", 0)
        query = replace(self._query, backwards=True, cursor=None)
        page: LogPage = await self._connection.read(query)
        self.unfinished = list(lines_of(page.unfinished, self._pattern))
        self._query = replace(self._query, cursor=page.newest)
        lines: list[Line] = []  # the newest first
        while True:
            for chunk in page.chunks:
                if len(lines) < count:
                    lines += reversed(list(lines_of([chunk], self._pattern)))
            if len(lines) >= count or not page.more:
                return lines[:count][::-1]
            page = await self._connection.read(replace(query, cursor=page.cursor))

    async def read_all(self, tail: int | None) -> list[Line]:
        if tail is not None:
            lines = await self.read_last(tail) + self.unfinished
            return lines[max(0, len(lines) - tail) :]
        lines = await self.read_page()
        while self.behind:
            lines += await self.read_page()
        return lines + self.unfinished

    async def finds_any(self) -> bool:
        while not (await self.read_page() or self.unfinished):
            if not self.behind:
                return False
        return True

    def _take(self, page: LogPage) -> list[Line]:
        self._query = replace(self._query, cursor=page.cursor)
        self.unfinished = list(lines_of(page.unfinished, self._pattern))
        return list(lines_of(page.chunks, self._pattern))


def lines_of(chunks: Iterable[Chunk], pattern: re.Pattern[str] | None = None) -> Iterator[Line]:
    for chunk in chunks:
        label = chunk.label
        origin = (chunk.time, label.job, label.attempt, chunk.node, label.rank, chunk.stream)
        texts = chunk.lines.decode(errors="backslashreplace").split("\n")[:-1]
        for text in filter(pattern.search, texts) if pattern else texts:
            yield Line(*origin, text, label.role, label.pid or None)


def rank_numbers(rank: Ranks) -> tuple[int, ...] | None:
    if rank is None:
        return None
    ranks = rank if isinstance(rank, Iterable) and not isinstance(rank, str) else [rank]
    return tuple(checks.whole_number(each, "rank", 0, checks.MOST_RANKS) for each in ranks)


def _nodes(node: Nodes) -> tuple[str, ...] | None:
    if node is None:
        return None
    nodes = tuple(node) if isinstance(node, Iterable) and not isinstance(node, str) else (node,)
    for name in nodes:
        if not isinstance(name, str) or not re.fullmatch(r"node-\d+", name):
            raise BadInput(f"{name!r} is not a node's name, such as 'node-0'.")
    return nodes
