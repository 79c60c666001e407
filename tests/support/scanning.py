import itertools
import json

from tokenmill.text.output.formats import Expectation
from tokenmill.text.output.parsers import REASONING_FORMATS, TOOL_FORMATS
from tokenmill.text.output.pieces import calls_in
from tokenmill.text.output.scanner import Scanner
from tokenmill.text.stop_strings import StopStrings

# One name for each format, since the others are only other names.
TOOL_PARSERS = list({form: name for name, form in reversed(TOOL_FORMATS.items())}.values())


def expect(tool_parser=None, reasoning_parser=None, schemas=None, **rest):
    calls = TOOL_FORMATS.get(tool_parser)
    return Expectation(
        (calls and calls.reasoning) or REASONING_FORMATS.get(reasoning_parser), calls, schemas or {}, **rest
    )


def scan(expected, text, cuts=(), *, is_cut=False, stops=()):
    """Returns the reasoning, the text, and each call's name and raw arguments."""
    scanner, edges = Scanner(expected, StopStrings(stops)), [0, *sorted(cuts), len(text)]
    pieces = [piece for start, end in itertools.pairwise(edges) for piece in scanner.feed(text[start:end])]
    pieces += scanner.feed("", is_last=True, is_cut=is_cut)
    reasoning, said = ("".join(piece.text for piece in pieces if piece.kind == kind) for kind in ("reasoning", "text"))
    return reasoning, said, [list(call) for call in calls_in(pieces)]


def parsed(expected, text):
    """The same with the arguments as values, once it is seen not to depend on the cuts."""
    reasoning, said, calls = whole = scan(expected, text)
    assert scan(expected, text, range(len(text))) == whole
    return reasoning, said, [(name, json.loads(arguments)) for name, arguments in calls]
