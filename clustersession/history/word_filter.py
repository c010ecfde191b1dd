"""Finds the lines that hold certain words, in raw bytes and in time linear in their size."""

from collections.abc import Iterator

from clustersession.protocol.requests import Words

_LIKE_ASCII = "\u0130\u0131\u017f\u212a"  # to a pattern that ignores case, these are i, s and k


class WordFilter:
    def __init__(self, words: Words) -> None:
        self._any_case = words.any_case
        self._groups = [[self._folded(word.encode()) for word in group] for group in words.groups]

    def can_filter(self, data: bytes) -> bool:
        """False if the text that a reader sees differs from the bytes, as with `\\xff`."""
        if data.isascii():
            return True
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return False
        return not (self._any_case and any(letter in text for letter in _LIKE_ASCII))

    def lines(self, data: bytes) -> Iterator[tuple[int, int]]:
        """The start and end of each line that passes, in order."""
        data = self._folded(data)
        following = {word: -1 for group in self._groups for word in group}
        start = 0
        while True:
            for word, place in following.items():
                if place < start:
                    found = data.find(word, start)
                    following[word] = len(data) if found < 0 else found
            # No line before the one with the farthest group can hold them all.
            farthest = max(min(following[word] for word in group) for group in self._groups)
            if farthest == len(data):
                return
            line = data.rfind(b"\n", 0, farthest) + 1
            if line > start and len(self._groups) > 1:
                start = line
            else:
                start = data.find(b"\n", farthest) + 1 or len(data)
                yield line, start

    def _folded(self, data: bytes) -> bytes:
        return data.lower() if self._any_case else data
