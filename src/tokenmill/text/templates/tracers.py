"""Finds out what a template loses, by adding a unique number to each text and looking for it in the prompt."""

import re

_TRACER = re.compile(r"7391\d{7}937")


class Tracers:
    """Hands out the numbers. They are digits, so that a template's escaping and case changes leave them alone."""

    def __init__(self) -> None:
        self.issued: list[str] = []

    def new(self) -> str:
        self.issued.append(f"7391{len(self.issued):07}937")
        return self.issued[-1]

    def added_to(self, text: str) -> str:
        """Appends a new tracer to the text. Blank text gets none, since templates treat it specially."""
        return text + self.new() if text.strip() else text

    def missing_from(self, prompt: str) -> set[str]:
        return set(self.issued).difference(_TRACER.findall(prompt))
