"""Finds stop strings in text that arrives piece by piece."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """Holds back the end of the text for as long as it may be the start of a stop string.

    It runs on the engine's thread, so each character costs a few calls of C code, however many
    stop strings there are and however much is held back.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._held = ""
        # The stop string that has ended the text.
        self.found: str | None = None

    def add(self, piece: str) -> str:
        """Returns the text that is now safe to show."""
        stops, text = self._stops, self._held + piece
        if not stops:
            return piece
        matches = [
            (end - len(stop), stop)
            for end in range(len(self._held) + 1, len(text) + 1)
            if text.endswith(stops, 0, end)
            for stop in stops
            if text.endswith(stop, 0, end)
        ]
        if matches:
            start, self.found = min(matches)
            self._held = ""
            return text[:start]
        start = 0
        while start < len(text) and not self._starts_a_stop(text[start:]):
            start += 1
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """Releases what is held back, because no more of this text will come."""
        held, self._held = self._held, ""
        return held

    def _starts_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
