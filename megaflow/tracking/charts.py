"""Charts of a run's metrics, as SVG. No name from a run is drawn into one: captions are the page's."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLOURS = (
    "#2f6fb7 #e08a1e #3d9a6b #c4494f #8565b8 #8a6a52 #d16fb0 #4aa8b8 #a3a53a #7f7f7f #9cc3ea #f3c98b #1f3a4d #a8d8b9"
).split()
_MOST_POINTS = 400
_CURVES_SIZE = 4.2, 2.3

type Rows = Sequence[Mapping[str, Any]]


class Line(NamedTuple):
    rows: Rows
    metric: str
    colour: str


def curves(rows: Rows, names: Sequence[str], size: tuple[float, float] = _CURVES_SIZE) -> Any:
    return lines([Line(rows, name, colour) for name, colour in zip(names, COLOURS, strict=False)], size=size)


def lines(
    each: Sequence[Line], resumes: Sequence[tuple[int, str]] = (), size: tuple[float, float] = _CURVES_SIZE
) -> Any:
    """`resumes` has the steps after which a dotted line goes, each with its colour."""
    axes = _axes(size)
    for rows, metric, colour in each:
        steps, values = _thinned([(row["step"], row[metric]) for row in rows if row.get(metric) is not None])
        axes.plot(steps, values, color=colour, linewidth=1.5, marker="o" if len(steps) < 30 else "", markersize=3)
    for step, colour in resumes:
        axes.axvline(step + 0.5, color=colour, linewidth=1, linestyle=":", gid="resume")
    return axes


def stack(rows: Rows, names: Sequence[str]) -> Any:
    axes = _axes((9, 2.6))
    layers = [_thinned([(row["step"], row.get(name) or 0) for row in rows]) for name in names]
    steps = layers[0][0]
    floor = [0.0] * len(layers[0][0])
    width = 0.8 if len(steps) < 2 else (steps[-1] - steps[0]) / (len(steps) - 1) * (0.8 if len(steps) < 60 else 1)
    for index, (_, values) in enumerate(layers):
        axes.bar(steps, values, width, floor, color=COLOURS[index % len(COLOURS)])
        floor = [below + value for below, value in zip(floor, values, strict=True)]
    axes.set_ylabel("seconds")
    return axes


def svg(axes: Any) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "megaflow"}):
        axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _axes(size: tuple[float, float]) -> Any:
    axes = Figure(size, layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.set(xlabel="step", axisbelow=True)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(axis="y", color="#e6e6e6")
    return axes


def _thinned(points: list[tuple[int, float]]) -> tuple[list[float], list[float]]:
    """Average a long run's steps in equal runs."""
    size = -(-len(points) // _MOST_POINTS) or 1
    runs = [points[first : first + size] for first in range(0, len(points), size)]
    steps, values = ([sum(point[axis] for point in run) / len(run) for run in runs] for axis in (0, 1))
    return steps, values
