"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Mapping, Sequence


class StopStrings:
    """Holds back text that may be the start of a stop string. How the text is split does not matter."""

    def __init__(
        self, stops: Sequence[str], *, include_match: bool = False, aliases: Mapping[str, str] | None = None
    ) -> None:
        """Sets up the search. `aliases` maps other spellings to the stop strings that they count as."""
        self.match: str | None = None  # the stop string that ended the text
        self.is_armed = True  # a match that is completed while this is false is ordinary text
        self._stops = {stop: stop for stop in stops} | dict(aliases or {})
        self._include_match = include_match
        self._held = ""

    @property
    def is_empty(self) -> bool:
        return not self._stops

    @property
    def dropped(self) -> str:
        """Returns the stop string that ended the text, if it was left out of it."""
        return "" if self._include_match else self.match or ""

    def push(self, piece: str, *, is_last: bool = False) -> str:
        """Returns the text that is safe to show."""
        if not self._stops:
            return piece
        text, seen = self._held + piece, len(self._held)
        starts = ((text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops if self.is_armed)
        if matches := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            _, start, spelling = min(matches)
            self.match, self._held = self._stops[spelling], ""
            return text[:start] + self.match if self._include_match else text[:start]
        safe = len(text) if is_last else min(_start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
