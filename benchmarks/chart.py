#!/usr/bin/env python3
"""Draws docs/performance.svg from the table under "Speed" in docs/performance.md."""

import itertools
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
PROCESSOR = "Zen 5"
ENGINES = {"tokenmill": "#0b7285", "ik_llama.cpp": "#e8a33d", "llama.cpp": "#adb5bd"}
LEFT, BAR_WIDTH, BAR_HEIGHT, ROW_HEIGHT, TOP = 190, 460, 13, 52, 60


def speed_table() -> list[list[str]]:
    lines = (DOCS / "performance.md").read_text().partition("\n## Speed\n")[2].splitlines()
    table = itertools.takewhile(bool, itertools.dropwhile(lambda line: not line.startswith("|"), lines))
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in table if f"| {PROCESSOR} |" in line]


def main() -> None:
    rows = speed_table()
    largest = max(float(rate) for row in rows for rate in row[1:4])
    shapes = [f'<text x="12" y="22" font-weight="bold">Qwen3-4B as Q4_K_M on two {PROCESSOR} cores, tokens/s</text>']
    for index, (engine, colour) in enumerate(ENGINES.items()):
        x = LEFT + 110 * index
        shapes.append(f'<rect x="{x}" y="34" width="12" height="12" fill="{colour}"/>')
        shapes.append(f'<text x="{x + 17}" y="45">{engine}</text>')
    for row, (case, *rates) in enumerate(rows):
        top = TOP + row * ROW_HEIGHT
        shapes.append(f'<text x="{LEFT - 8}" y="{top + 25}" text-anchor="end">{case}</text>')
        for index, (rate, colour) in enumerate(zip(rates, ENGINES.values(), strict=False)):
            y, width = top + index * (BAR_HEIGHT + 1), round(float(rate) / largest * BAR_WIDTH)
            shapes.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="{BAR_HEIGHT}" fill="{colour}"/>')
            shapes.append(f'<text x="{LEFT + width + 5}" y="{y + 11}" font-size="11">{rate}</text>')
    size = f'width="{LEFT + BAR_WIDTH + 60}" height="{TOP + len(rows) * ROW_HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    (DOCS / "performance.svg").write_text("\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
