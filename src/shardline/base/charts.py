"""Lays out line charts, which `templates/chart.html` draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTH, HEIGHT = 440, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 30, 12, 38
_DATES = 4

Point = tuple[float, float]


class Event(NamedTuple):
    """A point that is drawn as a symbol. `kind` selects the symbol, and `title` describes it."""

    point: Point
    kind: str
    title: str


@dataclass(frozen=True)
class Chart:
    """A chart in SVG coordinates. `xs` and `ys` are its ticks, as a position and a text."""

    size: tuple[int, int]
    label: str
    xs: list[tuple[float, str]]
    ys: list[tuple[float, str]]
    mark: float | None
    level: float | None
    series: dict[str, list[Point]]
    events: list[Event]


def _ticks(values: Sequence[float], least_step: float) -> list[float]:
    """Returns about five round numbers that enclose the values."""
    low, high = min(values), max(values)
    rough = max((high - low) / 5, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    last = math.ceil(high / step - 1e-9)
    return [step * n for n in range(min(math.floor(low / step + 1e-9), last - 1), last + 1)]


def line_chart(
    series: Mapping[str, Sequence[Point]],
    label: str,
    *,
    percent: bool = False,
    shares: bool = False,
    mark: float | None = None,
    level: float | None = None,
    dates: Sequence[str] = (),
    events: Sequence[Event] = (),
) -> Chart:
    """Lays out a line chart of up to three named series. `label` is the title of the x axis.

    `percent` shows y as a percentage. With `shares`, x runs from 0 to 100%. With `dates`, x is an
    index into those. `mark` is the x of a vertical dashed line, and `level` the y of a horizontal
    one.
    """
    series = {name: points for name, points in series.items() if points}
    extent = [*(p for points in series.values() for p in points), *(e.point for e in events)]
    heights = [*(y for _, y in extent), *filter(None, [level])]
    ys = _ticks(heights, 0.01 if percent or max(heights) < 10 else 1)
    if dates:
        last = max(1, len(dates) - 1)
        places = {round(last * number / (_DATES - 1)) for number in range(_DATES)}
        xs = {float(x): "".join(dates[x : x + 1]) for x in sorted(places)}
    elif shares:
        xs = {x: f"{x:.0%}" for x in _ticks([0, 1], 0.2)}
    else:
        xs = {x: f"{x:,.0f}" for x in _ticks([x for x, _ in extent], 1)}

    def across(x: float) -> float:
        return round(_LEFT + (WIDTH - _LEFT - _RIGHT) * (x - min(xs)) / (max(xs) - min(xs)), 1)

    def down(y: float) -> float:
        return round(_TOP + (HEIGHT - _TOP - _BOTTOM) * (ys[-1] - y) / (ys[-1] - ys[0]), 1)

    return Chart(
        size=(WIDTH, HEIGHT),
        label=label,
        xs=[(across(x), text) for x, text in xs.items()],
        ys=[(down(y), f"{y:.0%}" if percent else f"{round(y, 3):,.10g}") for y in ys],
        mark=mark and across(mark),
        level=level and down(level),
        series={name: [(across(x), down(y)) for x, y in ps] for name, ps in series.items()},
        events=[e._replace(point=(across(e.point[0]), down(e.point[1]))) for e in events],
    )
