"""Tracks an answer's sentences, quotes and code, to tell a marker that is only mentioned from one that is meant."""

FENCE = "```"


class Prose:
    """Describes the place where the answer so far ends, however its text was cut."""

    def __init__(self) -> None:
        self.is_in_block = False  # a code block is open
        self._has_words = False  # on an earlier line, outside code blocks
        self._start_line()

    @property
    def is_in_example(self) -> bool:
        """Says whether this is a code block that words lead up to. Some models fence a call that is all they write."""
        return self.is_in_block and self._has_words

    @property
    def is_in_inline_code(self) -> bool:
        return self._num_backticks % 2 == 1

    @property
    def is_quoted(self) -> bool:
        return self.is_in_block or self.is_in_inline_code or self._num_quotes % 2 == 1

    @property
    def is_mention(self) -> bool:
        """Says whether a marker here would stand in a sentence, a quotation or code."""
        is_in_sentence = self._last == " " and self._last_non_space not in ("", ".", "!", "?")
        return is_in_sentence or self.is_quoted

    def add(self, text: str) -> None:
        first, *others = text.split("\n")
        self._extend_line(first)
        for line in others:
            self._end_line()
            self._extend_line(line)

    def _start_line(self) -> None:
        self._line_start = self._last = self._last_non_space = ""
        self._num_backticks = self._num_quotes = 0

    def _extend_line(self, text: str) -> None:
        self._line_start = (self._line_start + text).lstrip()[: len(FENCE)]
        self._num_backticks += text.count("`")
        self._num_quotes += text.count('"') - (self._last + text).count('\\"')
        self._last = text[-1:] or self._last
        self._last_non_space = text.rstrip()[-1:] or self._last_non_space

    def _end_line(self) -> None:
        if self._line_start == FENCE and self._num_backticks < 2 * len(FENCE):
            self.is_in_block = not self.is_in_block
        elif self._line_start and not self.is_in_block:
            self._has_words = True
        self._start_line()
