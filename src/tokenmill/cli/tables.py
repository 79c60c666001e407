"""Prints the tables of `list` and `ps`."""

from collections.abc import Sequence


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints aligned columns. A cell may come from a file or a server, so it cannot steer the terminal."""
    lines = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
