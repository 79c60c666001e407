"""Turns Markdown into a tree that the page builds its elements from, so that no text is ever read as HTML."""

import html
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, TypeAlias
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it.tree import SyntaxTreeNode
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound

from tokenmill.text.markdown.parser import parse

# An element is its tag, its attributes and its children.
Node: TypeAlias = "str | tuple[str, dict[str, str], list[Node]]"

_URL = re.compile(r"(https?://[^\s<>\"]*[^\s<>\"'.,;:!?)\]}*_])")
_BREAK = re.compile(r"<br ?/?>")
_COLOURS = {Comment: "comment", String: "string", Number: "number", Keyword: "keyword", Operator.Word: "keyword"}
_COLOURS |= dict.fromkeys((Name.Function, Name.Class, Name.Builtin, Name.Tag, Name.Attribute, Name.Decorator), "name")
_COLOURS |= {Generic.Inserted: "inserted", Generic.Deleted: "deleted"}
_ALIGNED = re.compile(r"(?:(?<=\\begin\{)|(?<=\\end\{))(?:aligned|gathered)(?=\})")  # the library lacks these
_MAX_HIGHLIGHTED = 50_000  # characters
# LaTeX can also ask for links and styles, which are left out.
_MATH_TAGS = re.compile(
    "math|m(i|n|o|text|space|row|frac|sqrt|root|style|padded|phantom|enclose|sub|sup|subsup|under|over|underover|table|tr|td)"
)
_MATH_ATTRIBUTES = re.compile(
    "display|displaystyle|scriptlevel|mathvariant|stretchy|fence|form|accent|accentunder|separator|largeop|movablelimits"
    "|linethickness|minsize|maxsize|lspace|rspace|width|columnalign|notation"
)


def render(text: str, *, is_unfinished: bool) -> dict[str, Any]:
    """Returns a text's `blocks`, and the line on which each `starts`. Code that is still growing is not highlighted."""
    blocks = SyntaxTreeNode(parse(text)).children
    growing = blocks[-1] if is_unfinished and blocks else None
    nodes = [node for block in blocks for node in _nodes(block, highlights=block is not growing)]
    return {"blocks": nodes, "starts": [block.map[0] if block.map else 0 for block in blocks]}


def _nodes(node: SyntaxTreeNode, *, highlights: bool) -> list[Node]:
    children = [converted for child in node.children for converted in _nodes(child, highlights=highlights)]
    match node.type:
        case "inline":
            return children
        case "text":
            return list(_text(node))
        case "code_inline":
            return [("code", {}, [node.content])]
        case "fence" | "code_block":
            language, code = "".join(node.info.split()[:1]), node.content.removesuffix("\n")
            parts: list[Node] = list(_highlighted(code, language)) if highlights else [code]
            return [("pre", {"title": node.info.strip()}, parts)]
        case "math":
            return [_formula(node)]
        case "link":
            return [("a", {"href": str(node.attrs["href"])}, children)]
        case "list_item" if node.info and node.parent and node.info != node.parent.children[0].info:
            return [("li", {"value": node.info}, children)]  # a list that repeats its first number counts on from it
        case "ordered_list":
            return [("ol", {"start": str(node.attrs.get("start", 1))}, children)]
        case "th" | "td" if "style" in node.attrs:
            return [(node.tag, {"class": str(node.attrs["style"]).removeprefix("text-align:")}, children)]
    return [(node.tag, {}, children)]


def _text(node: SyntaxTreeNode) -> Iterator[Node]:
    """Links bare addresses, and breaks the lines of a table's cell, which Markdown has no other way to do."""
    around, parent = set(), node.parent
    while parent:
        around.add(parent.type)
        parent = parent.parent
    for number, line in enumerate(_BREAK.split(node.content) if "td" in around else [node.content]):
        if number:
            yield ("br", {}, [])
        for place, piece in enumerate([line] if "link" in around else _URL.split(line)):
            if piece:
                yield ("a", {"href": piece}, [piece]) if place % 2 else piece


def _highlighted(code: str, language: str) -> Iterable[Node]:
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return [code]
    tokens = list(lexer.get_tokens(code)) if len(code) <= _MAX_HIGHLIGHTED else []
    runs = groupby(tokens, lambda token: next((colour for kind, colour in _COLOURS.items() if token[0] in kind), ""))
    pieces = [(colour, "".join(text for _, text in run)) for colour, run in runs]
    if pieces and not code.endswith("\n"):  # a lexer ends the last line
        pieces[-1] = pieces[-1][0], pieces[-1][1].removesuffix("\n")
    if "".join(text for _, text in pieces) != code:
        return [code]
    return [("span", {"class": colour}, [text]) if colour else text for colour, text in pieces if text]


def _formula(node: SyntaxTreeNode) -> Node:
    """Returns a formula as MathML, or as it was written if it is not all understood."""
    if re.search(r"(?<!\\)%", node.content):  # LaTeX would drop the rest as a comment, which no answer means
        return node.markup
    try:
        latex = _ALIGNED.sub("align*", node.content.strip())
        return _math_node(convert_to_element(latex, display=node.info))
    except Exception:  # the library has a class for each mistake, and no base for them
        return node.markup


def _math_node(element: Element) -> Node:
    if not _MATH_TAGS.fullmatch(element.tag):
        raise ValueError(element.tag)
    attributes = {name: value for name, value in element.attrib.items() if _MATH_ATTRIBUTES.fullmatch(name)}
    text: list[Node] = [html.unescape(element.text)] if element.text else []
    return (element.tag, attributes, text + [_math_node(child) for child in element])
