"""Puts new rows in the tables of docs/performance.md, and draws its chart from them."""

import math
import re
from html import escape

from measure import REPOSITORY
from race import COLUMNS

PAGE = REPOSITORY / "docs/performance.md"
COLOURS = ["", "#c98500", "#8a8a8a", "#1f6fd0"]
LEFT, WIDTH, BAR, GAP, TOP = 340, 440, 13, 12, 64
TICKS = [0.01, 0.03, 0.1, 0.3, 1, 3, 10]


def cells(row: str) -> list[str]:
    return [cell.strip() for cell in row.split("|")[1:-1]]


def publish(row: str) -> None:
    """A row takes the place of the one that has its name."""
    lines = PAGE.read_text().splitlines()
    lines = [row if cells(line)[:1] == cells(row)[:1] else line for line in lines]
    PAGE.write_text("\n".join(lines) + "\n")
    PAGE.with_suffix(".svg").write_text(drawn(lines))


def place(ratio: float) -> float:
    share = math.log(min(max(ratio, TICKS[0]), TICKS[-1]) / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return round(LEFT + WIDTH * share, 1)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def drawn(lines: list[str]) -> str:
    """The page's first table, as a bar from 1× for each ratio."""
    start = next(number for number, line in enumerate(lines) if line.startswith("|---"))
    shapes, y = [], TOP
    for name, *times, _ in map(cells, lines[start + 1 : lines.index("", start)]):
        found = [(colour, re.search(r"([\d.]+)×", time)) for colour, time in zip(COLOURS, times, strict=True)]
        ratios = [(colour, float(ratio[1])) for colour, ratio in found if ratio]
        label = name.replace("`", "") + ("" if times[0] else " (to ccache)")
        shapes += [text(LEFT - 10, y + len(ratios) * BAR / 2 + 4, label, "end")] if ratios else []
        for colour, ratio in ratios:
            left, right = sorted([place(1), place(ratio)])
            shapes.append(
                f'<rect x="{left}" y="{y}" width="{max(right - left, 1):.1f}" height="{BAR - 2}" fill="{colour}"/>'
            )
            shapes.append(text(right + 4, y + BAR - 3, f"{ratio:.2f}"))
            y += BAR
        y += GAP if ratios else 0
    frame = [text(10, 22, "Time, as a multiple of CMake + Ninja's")]
    for number, (colour, tool) in enumerate(list(zip(COLOURS, COLUMNS, strict=True))[1:]):
        x = LEFT + 130 + number * 110
        frame += [f'<rect x="{x}" y="12" width="11" height="11" fill="{colour}"/>', text(x + 16, 22, tool)]
    for tick in TICKS:
        line = f'<path d="M{place(tick)} {TOP - 10}V{y}" stroke="{"#333" if tick == 1 else "#e2e2e2"}"/>'
        frame += [line, text(place(tick), TOP - 16, f"{tick}×", "middle")]
    size = f'viewBox="0 0 {LEFT + WIDTH + 50} {y + 6}" font-family="sans-serif" font-size="12" fill="#222"'
    top = [f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', '<rect width="100%" height="100%" fill="#fff"/>']
    return "\n".join([*top, *frame, *shapes, "</svg>", ""])
