"""One choice's text, as its bytes arrive."""

import codecs
from collections.abc import Sequence


class Transcript:
    """Gives out only what can no longer change: whole characters that do not begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def add(self, piece: bytes, *, last: bool = False, may_stop: bool = True) -> str:
        text = self._held + self._decoder.decode(piece, last)
        if not self._stops:
            return text
        if may_stop and (found := [place for stop in self._stops if (place := self._find(stop, text)) >= 0]):
            self.stopped, self._held = True, ""
            return text[: min(found)]
        settled = len(text) if last else self._first_doubt(text)
        self._held = text[settled:]
        return text[:settled]

    def _find(self, stop: str, text: str) -> int:
        """One that was whole before, and did not stop the text then, does not now."""
        return text.find(stop, max(0, len(self._held) - len(stop) + 1))

    def _first_doubt(self, text: str) -> int:
        for place in range(len(text)):
            if any(stop.startswith(text[place:]) for stop in self._stops):
                return place
        return len(text)
