"""The geometry of the report's line charts; `templates/chart.html` draws it as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

WIDTH, HEIGHT = 440, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 22, 26, 38
_COLOURS = ("#2563eb", "#d97706")

Point = tuple[float, float]


class Series(NamedTuple):
    """One line, in the picture's coordinates."""

    name: str
    colour: str
    points: list[Point]


@dataclass(frozen=True)
class Chart:
    """`xs` and `ys` are the ticks: where each is, and what it says."""

    size: tuple[int, int]
    label: str
    xs: list[tuple[float, str]]
    ys: list[tuple[float, str]]
    diagonal: bool
    mark: float | None
    level: float | None
    series: list[Series]


def _ticks(values: Sequence[float], least_step: float) -> list[float]:
    """About five round numbers that enclose the values."""
    low, high = min(values), max(values)
    rough = max((high - low) / 5, least_step)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    last = math.ceil(high / step - 1e-9)
    return [step * n for n in range(min(math.floor(low / step + 1e-9), last - 1), last + 1)]


def lines(
    series: Mapping[str, Sequence[Point]],
    label: str,
    *,
    percent: bool = False,
    shares: bool = False,
    diagonal: bool = False,
    mark: float | None = None,
    level: float | None = None,
) -> Chart:
    """With `shares`, x runs from 0 to 100%, and with `diagonal` y too.

    `mark` is an x to draw a rule at, and `level` a y.
    """
    series = {name: points for name, points in series.items() if points}
    extent = [(0.0, 0.0), (1.0, 1.0)] if diagonal else [p for ps in series.values() for p in ps]
    xs = _ticks([0, 1], 0.2) if shares else _ticks([x for x, _ in extent], 1)
    ys = _ticks([*(y for _, y in extent), *filter(None, [level])], 0.01)

    def across(x: float) -> float:
        return round(_LEFT + (WIDTH - _LEFT - _RIGHT) * (x - xs[0]) / (xs[-1] - xs[0]), 1)

    def down(y: float) -> float:
        return round(_TOP + (HEIGHT - _TOP - _BOTTOM) * (ys[-1] - y) / (ys[-1] - ys[0]), 1)

    return Chart(
        size=(WIDTH, HEIGHT),
        label=label,
        xs=[(across(x), f"{x:.0%}" if shares else f"{x:,.0f}") for x in xs],
        ys=[(down(y), f"{y:.0%}" if percent else f"{y:.3g}") for y in ys],
        diagonal=diagonal,
        mark=mark and across(mark),
        level=level and down(level),
        series=[
            Series(name, colour, [(across(x), down(y)) for x, y in points])
            for (name, points), colour in zip(series.items(), _COLOURS, strict=False)
        ],
    )
