"""Sets markdown-it up for models' answers, which mix Markdown with formulas, paths and code that are not marked.

CommonMark takes characters away from those: the asterisks of 2*x + 3*y, a path's backslashes, and indentation. The
inline rules here replace the ones that do so.
"""

import re
from collections.abc import Iterable
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.rules_inline.state_inline import Delimiter
from markdown_it.token import Token

from tokenmill.text.markdown.lines import MATH, mend_lines, without_guards

_RUN = re.compile(r"\*+|_+")
_OPERAND_END, _OPERAND_START = re.compile(r"[A-Za-z0-9)\]}/^]"), re.compile(r"[A-Za-z0-9(\[{]")
_PATH = re.compile(r":\\|\\[A-Za-z0-9.\\]")
_LONGEST_WORD = 200


def parse(text: str) -> list[Token]:
    """Returns markdown-it's tokens. A formula is a `math` token, with its source in `markup` and LaTeX in `content`."""
    tokens = _parser().parse(mend_lines(text))
    _restore(tokens)
    return tokens


@cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
    parser.disable(["entity", "reference", "image"])
    parser.validateLink = lambda url: url.lower().startswith(("http://", "https://", "mailto:"))  # type: ignore[method-assign]
    rules = parser.inline.ruler
    for name, rule in (("newline", _newline), ("escape", _escape), ("emphasis", _emphasis)):
        rules.at(name, rule)
    rules.before("escape", "math", _math)
    return parser


def _restore(tokens: Iterable[Token]) -> None:
    for token in tokens:
        token.content, token.markup = without_guards(token.content), without_guards(token.markup)
        if token.type == "code_block":  # as often as not, it is the body of a function whose first line came before
            token.content = re.sub(r"(?m)^(?=.)", "    ", token.content)
        _restore(token.children or ())


def _newline(state: StateInline, silent: bool) -> bool:
    """Breaks the line, and leaves the next one its indentation."""
    if state.src[state.pos] != "\n":
        return False
    if not silent:
        state.push("hardbreak", "br", 0)
    state.pos += 1
    return True


def _escape(state: StateInline, silent: bool) -> bool:
    """Takes a marker after a backslash as text. The backslash is dropped, unless the word looks like a path."""
    pair = state.src[state.pos : min(state.pos + 2, state.posMax)]
    if pair not in (r"\*", r"\_", r"\$", r"\#", r"\`", r"\\"):
        return False
    if not silent:
        word = (state.src[max(state.pos - _LONGEST_WORD, 0) : state.pos] + pair).split()[-1]
        state.pending += pair if _PATH.search(word) else pair[1]
    state.pos += 2
    return True


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Lists the markers that may open or close emphasis, for markdown-it to pair. Operators and names have none."""
    if silent or not (run := _RUN.match(state.src, state.pos, state.posMax)):
        return False
    before = state.src[state.pos - 1] if state.pos else " "
    after = state.src[run.end()] if run.end() < state.posMax else " "
    opens, closes = not after.isspace() and after not in ",;)]}/", not before.isspace() and before not in "([{/"
    if run[0][0] == "*":
        follows_operand, precedes_operand = bool(_OPERAND_END.match(before)), bool(_OPERAND_START.match(after))
        if run[0] == "**":  # bold is often a path, or a part of a word
            opens = opens or (after == "/" and not state.src.startswith("/*", run.end()))
            closes = closes or (before == "/" and after != "/")
            word = (state.src[max(state.pos - _LONGEST_WORD, 0) : state.pos] + run[0]).split()[-1]
            follows_operand &= not word.startswith("**") and (after.isascii() or not after.isalpha())
            precedes_operand &= not after.isalpha()
        opens, closes = opens and not follows_operand, closes and not (follows_operand and precedes_operand)
    else:  # more underscores than one are a name, such as __init__
        is_single = run[0] == "_"
        opens, closes = opens and is_single and not before.isalnum(), closes and is_single and not after.isalnum()
    for marker in run[0]:
        state.push("text", "", 0).content = marker
        state.delimiters.append(Delimiter(ord(marker), len(run[0]), len(state.tokens) - 1, -1, opens, closes))
    state.pos = run.end()
    return True


def _math(state: StateInline, silent: bool) -> bool:
    if not (found := MATH.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("math", "math", 0)
        token.markup, token.content = found[0], found[found.lastindex or 0]
        token.info = "block" if found[0].startswith(("$$", r"\[")) else "inline"
    state.pos = found.end()
    return True
