"""Mends the lines that CommonMark's block rules would misread. It never adds or removes a line."""

import re
import textwrap

# A dollar sign is maths only as Pandoc has it, so that prices and a shell's variables stay text.
MATH = re.compile(
    r"\\\((.{1,2000}?)\\\)|\\\[(.{1,4000}?)\\\]|(?<!\$)\$\$(?!\$| \|\s)(.{1,4000}?)\$\$"
    r"|(?<![\w$])\$(?![\s)\],])([^$\n`]{1,500})(?<![\s\\(])\$(?!\w)",
    re.S,
)
_FENCE = re.compile(r"( *(?:(?:[-*+]|\d{1,9}[.)]) +)?)(`{3,}(?=[^`]*$)|~{3,})")
_DELIMITER_ROW = re.compile(r"[\s|]*:?-[-:|\s]*")
_SPAN = re.compile(rf"(?<!`)(`{{1,3}})(?!`).{{1,500}}?(?<!`)\1(?!`)|{MATH.pattern}")
_PIPE = re.compile(r"(?<!\\)\|")
_HEADING, _ITEM = re.compile(r" *#{2,6} "), re.compile(r" *(?:[-*+]|\d{1,9}[.)]) ")
_MAX_MATH_LINES = 60
# These noncharacters stand for a pipe that divides no cells, and keep a line from starting a block.
_PIPE_GUARD, _LINE_GUARD = "\ufdd0", "\ufdd1"


def mend_lines(text: str) -> str:
    lines, index = re.split(r"\r\n?|\n", re.sub(f"[{_PIPE_GUARD}{_LINE_GUARD}]", "\ufffd", text)), 0
    while index < len(lines):
        if fence := _FENCE.match(lines[index]):
            index = _align_fence(lines, index, len(fence[1]), fence[2])
        elif index and "|" in lines[index] and _DELIMITER_ROW.fullmatch(lines[index]):
            index = _guard_table(lines, index)
        elif lines[index].strip() == r"\[":
            index = _guard_formula(lines, index, r"\]")
        elif lines[index].count("$$") % 2 and "`" not in lines[index]:
            index = _guard_formula(lines, index, "$$")
        index += 1
    return "\n".join(lines)


def without_guards(text: str) -> str:
    return text.replace(_PIPE_GUARD, "|").replace(_LINE_GUARD, "")


def _align_fence(lines: list[str], first: int, column: int, marker: str) -> int:
    """Indents code as far as its fence, or it would end a list's item and its closing fence would open another."""
    end, is_closed = _end_of_code(lines, first, column, marker)
    code = lines[first + 1 : end]
    missing = column - min((len(line) - len(line.lstrip(" ")) for line in code if line.strip()), default=column)
    if 0 < missing <= 40:
        lines[first + 1 : end] = [textwrap.indent(line, " " * missing) for line in code]
    if is_closed:
        lines[end] = " " * column + lines[end].strip()
    return end if is_closed else end - 1


def _end_of_code(lines: list[str], first: int, column: int, marker: str) -> tuple[int, bool]:
    """Returns the line that ends a fenced block, and whether it is a closing fence.

    Where a block in a list has none before the next block opens, it ends with its item.
    """
    closing, item_end = re.compile(rf" {{0,{column + 3}}}{marker}+\s*"), 0
    for index in range(first + 1, len(lines)):
        line = lines[index]
        if closing.fullmatch(line):
            return index, True
        if not item_end and line[:column].strip() and (_ITEM.match(line) or _HEADING.match(line)):
            item_end = index
        if item_end and marker in line:
            break
    return item_end or len(lines), False


def _guard_formula(lines: list[str], first: int, closer: str) -> int:
    """Keeps a displayed formula in one paragraph, even if a line of it is blank or starts with a minus."""
    is_alone, end = len(lines[first].strip()) == len(closer), first  # if not, it may be a price
    for index in range(first + 1, min(first + _MAX_MATH_LINES, len(lines))):
        line = lines[index]
        if _FENCE.match(line) or _HEADING.match(line):
            break
        if not is_alone and (not line.strip() or _ITEM.match(line) or _DELIMITER_ROW.fullmatch(line)):
            break
        if closer in line:
            end = index
            break
    indent = lines[first].removesuffix(lines[first].lstrip())
    for index in range(first + 1, end + 1):
        lines[index] = indent + _LINE_GUARD + lines[index].removeprefix(indent)
    return end


def _guard_table(lines: list[str], delimiter_row: int) -> int:
    """Guards the pipes within code and formulas, and those past the last column, whose cells would be dropped."""
    columns, index = lines[delimiter_row].strip().strip("|").count("|") + 1, delimiter_row - 1
    while index < len(lines) and "|" in lines[index] and not (index > delimiter_row and _FENCE.match(lines[index])):
        row = _SPAN.sub(lambda span: _PIPE.sub(_PIPE_GUARD, span[0]), lines[index].rstrip())
        cells = _PIPE.split(row)
        kept, end = columns - bool(cells[0].strip()), len(cells) - (not cells[-1])
        lines[index] = "|".join([*cells[:kept], _PIPE_GUARD.join(cells[kept:end]), *cells[end:]]) if end > kept else row
        index += 1
    return max(index - 1, delimiter_row)
