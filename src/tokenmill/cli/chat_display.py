"""Shows an answer as it comes: as Markdown in a terminal, and as it is anywhere else."""

import re
import sys
import time
from typing import TYPE_CHECKING

from tokenmill.api.outputs import Delta

if TYPE_CHECKING:
    from rich.markdown import Markdown

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_REDRAW_SECONDS = 0.08


class PlainDisplay:
    """Prints text to stdout, and dimmed reasoning to stderr."""

    def __init__(self) -> None:
        self._is_thinking = False

    def show(self, delta: Delta) -> None:
        # A model's text must not steer the terminal.
        reasoning, answer = (_CONTROL_CHARACTERS.sub("", text) for text in (delta.reasoning, delta.text))
        if reasoning:
            dimmed = f"\x1b[2m{reasoning}\x1b[0m" if sys.stderr.isatty() else reasoning
            print(dimmed, end="", file=sys.stderr, flush=True)
        if answer and self._is_thinking:
            print("\n", file=sys.stderr, flush=True)
        self._is_thinking = (self._is_thinking or bool(reasoning)) and not answer
        if answer:
            self._write(answer)

    def close(self) -> None:
        print(flush=True)

    def _write(self, text: str) -> None:
        print(text, end="", flush=True)


class MarkdownDisplay(PlainDisplay):
    """Prints each block once it is complete, and redraws only the one that is still growing."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        super().__init__()
        self._console = Console(emoji=False, markup=False, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stderr=False)
        self._open_text = ""
        self._drawn_at = 0.0

    def close(self) -> None:
        self._live.stop()
        self._console.print(_markdown(self._open_text))

    def _write(self, text: str) -> None:
        from rich.segment import SegmentLines

        self._open_text += text
        if time.monotonic() - self._drawn_at < _REDRAW_SECONDS:
            return
        self._live.start()
        starts = [token.map[0] for token in _markdown(self._open_text).parsed if token.map and not token.level]
        lines = self._open_text.split("\n")
        # A block's first line may yet turn out to belong to the one before, as a list's next item does.
        if len(starts) > 1 and starts[-1] < len(lines) - 1:
            self._open_text = "\n".join(lines[starts[-1] :])
            self._live.update("")
            self._console.print(_markdown("\n".join(lines[: starts[-1]])))
            self._console.print()
        newest = self._console.render_lines(_markdown(self._open_text), pad=False)[2 - self._console.height :]
        self._live.update(SegmentLines(newest, new_lines=True), refresh=True)
        self._drawn_at = time.monotonic()


def open_display() -> PlainDisplay:
    return MarkdownDisplay() if sys.stdout.isatty() else PlainDisplay()


def _markdown(text: str) -> "Markdown":
    from rich.markdown import Markdown

    from tokenmill.text.markdown.parser import parse

    markdown = Markdown("", hyperlinks=False)
    markdown.parsed = parse(text)
    for token in (child for block in markdown.parsed for child in block.children or ()):
        if token.type == "math":  # a terminal shows it as it was written
            token.type, token.content, token.tag = "text", token.markup, ""
    return markdown
