"""Ends a JSON number in which a model has got stuck. llguidance has no way to bound the digits of a fraction."""

from collections.abc import Callable, Sequence

MAX_DIGITS = 40  # in a row; a 128-bit integer has 39
_NUMBER_BYTES = b"0123456789+-.eE"
_BEFORE_A_VALUE = b" \t\n:,[=>"


class DigitLimit:
    """Masks out digits after too many in a row. Each set of tokens is an integer with a bit for each token."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        def where(holds: Callable[[bytes], bool]) -> int:
            return int("".join("1" if holds(spelled) else "0" for spelled in reversed(tokens)), 2)

        self._digits = where(lambda spelled: spelled[:1].isdigit())
        self._zeros = where(lambda spelled: spelled[:1] == b"0")
        self._text_tokens = where(lambda spelled: spelled in (b'"', b"x"))

    def narrowed(self, mask: bytes, ending: bytes) -> bytes:
        """Returns the mask without digits if `ending`, from `number_ending`, has too many. Some token always stays."""
        if len(ending) <= MAX_DIGITS or not ending[-MAX_DIGITS:].isdigit() or ending[0] not in _BEFORE_A_VALUE:
            return mask
        allowed = int.from_bytes(mask, "little")
        if allowed & self._text_tokens:  # the digits are in a string, or in free text
            return mask
        # A bound may need one more digit, as 0.000 does to be above 0.
        return (allowed & ~self._digits or allowed & ~self._zeros or allowed).to_bytes(len(mask), "little")


def number_ending(ending: bytes, written: bytes) -> bytes:
    """Returns the output's last byte that cannot be in a number, followed by the latest bytes after it."""
    text = (ending or b" ") + written
    last = len(text.rstrip(_NUMBER_BYTES)) - 1
    return text[last : last + 1] + text[last + 1 :][-MAX_DIGITS:]
