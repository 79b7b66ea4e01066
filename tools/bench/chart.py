"""Draws speeds beside a peer's as an SVG bar chart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from textwrap import wrap

WIDTH, MARGIN, LINE_HEIGHT, LEGEND_HEIGHT, ROW_HEIGHT = 800, 16, 18, 32, 40
TITLE_COLUMNS = 85  # SVG does not wrap text. This allows 9 pixels a letter, for a wide bold font.
BAR_LEFT, BAR_LONGEST, BAR_HEIGHT = 230, 420, 14
OUR_COLOUR, PEER_COLOUR = "#1f6feb", "#afb8c1"


@dataclass(frozen=True)
class Comparison:
    model: str
    test: str
    voltaic: float  # tokens a second
    peer: float

    @property
    def ratio(self) -> float:
        return self.voltaic / self.peer


def _text(x: float, y: float, content: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{weight}">{escape(content)}</text>'


def _bar(x: float, y: float, length: float, colour: str, label: str) -> str:
    box = f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>'
    return box + _text(x + length + 6, y + BAR_HEIGHT - 2, label)


def _elements(title: Sequence[str], legend_top: int, rows: Sequence[Comparison]) -> Iterator[str]:
    yield '<rect width="100%" height="100%" fill="white"/>'  # also on a dark page
    for index, line in enumerate(title):
        yield _text(MARGIN, 24 + index * LINE_HEIGHT, line, "bold")
    yield _bar(BAR_LEFT, legend_top, BAR_HEIGHT, OUR_COLOUR, "voltaic")
    yield _bar(
        BAR_LEFT + 90, legend_top, BAR_HEIGHT, PEER_COLOUR, "llama.cpp; each pair is scaled to its speed"
    )
    # Speeds differ fifty-fold between tests, so the peer's bar is the unit of length.
    unit = BAR_LONGEST / max(1.0, *(row.ratio for row in rows))
    for index, row in enumerate(rows):
        top = legend_top + LEGEND_HEIGHT + index * ROW_HEIGHT
        yield _text(MARGIN, top + BAR_HEIGHT + 5, f"{row.model} {row.test}")
        yield _bar(
            BAR_LEFT, top, unit * row.ratio, OUR_COLOUR, f"{row.voltaic:,.0f} t/s, {row.ratio:.2f}\u00d7"
        )
        yield _bar(BAR_LEFT, top + BAR_HEIGHT + 2, unit, PEER_COLOUR, f"{row.peer:,.0f}")


def draw_chart(title: str, rows: Sequence[Comparison]) -> str:
    lines = wrap(title, TITLE_COLUMNS)
    legend_top = 20 + len(lines) * LINE_HEIGHT
    size = f'width="{WIDTH}" height="{legend_top + LEGEND_HEIGHT + len(rows) * ROW_HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, *_elements(lines, legend_top, rows), "</svg>\n"])
