"""A table's latency and throughput against the roofline, as SVG."""

from collections.abc import Sequence
from functools import partial

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from thresher.collect.checks import Flag, series
from thresher.collect.collection import Limits
from thresher.collect.tables import WORK, Row, Table, describe
from thresher.integers import cdiv
from thresher.report.charts import new_figure, to_svg

MAX_LINES, MAX_TICKS = 6, 6


def _latency(
    panel: Axes, table: Table, rows: list[Row], other_rows: list[Row], limits: Limits
) -> None:
    axis = table.axes[-1]
    lines, others = series(rows, table, axis), series(other_rows, table, axis)
    names = sorted([name for name in lines if name in others] or lines)
    picks = np.linspace(0, len(names) - 1, min(len(names), MAX_LINES)).round().astype(int)
    names = [names[pick] for pick in picks]
    for number, name in enumerate(names):
        line, plot = lines[name], partial(panel.plot, color=f"C{number}", lw=1.2, markersize=4)
        sizes = [row[axis] for row in line]
        label = describe(dict(part for part in name if not all(part in each for each in lines)))
        plot(sizes, [row["latency"] for row in line], "o-", label=label or "ours")
        if "thresher_format" in line[0]:
            plot(sizes, [limits.least_ms(row) for row in line], ":")
        beside = [row for row in others.get(name, ()) if row[axis] in sizes]
        plot([row[axis] for row in beside], [row["latency"] for row in beside], "x--")
    ticks = sorted({row[axis] for name in names for row in lines[name]})
    panel.set_xticks(ticks[:: cdiv(len(ticks), MAX_TICKS)])
    panel.tick_params("x", which="minor", bottom=False)
    panel.set(title=f"Latency, {len(names)} of {len(lines)} shapes", xlabel=axis, ylabel="ms")


def _throughput(
    panel: Axes, table: Table, rows: list[Row], flags: Sequence[Flag], limits: Limits
) -> None:
    bf16, fp8, nbytes, ms = (
        np.array([row[column] for row in rows]) for column in (*WORK, "latency")
    )
    intensity, tflops = (bf16 + fp8) / nbytes, (bf16 + fp8) / ms / 1e9
    span = np.geomspace(min(intensity.min(), 10) / 2, max(intensity.max(), 1000) * 2, 200)
    for name, chosen, peak, colour in (
        ("bfloat16", fp8 <= bf16, limits.bf16_flops, "black"),
        ("FP8", fp8 > bf16, limits.fp8_flops, "teal"),
    ):
        if chosen.any():
            panel.plot(span, np.minimum(span * limits.bytes, peak) / 1e12, ":", color=colour)
            panel.plot(intensity[chosen], tflops[chosen], ".", color=colour, alpha=0.6, label=name)
    panel.legend(loc="lower right", frameon=False, fontsize="small")
    suspect = {describe(flag.key) for flag in flags}
    marked = np.array([describe(table.key(row)) in suspect for row in rows])
    panel.plot(intensity[marked], tflops[marked], "o", color="red", fillstyle="none")
    panel.set(title="Throughput, all rows", xlabel="FLOP per byte", ylabel="TFLOP/s")


def table_chart(
    table: Table, rows: list[Row], other_rows: list[Row], flags: Sequence[Flag], limits: Limits
) -> str:
    """Tables that others collected do not say how much work a row is, so they have no roofline."""
    ours = "thresher_format" in rows[0]
    with matplotlib.rc_context({"text.parse_math": False}):
        figure, panels = new_figure(1 + ours, 5.0)
        for panel in panels:
            panel.set(xscale="log", yscale="log")
            for axis in (panel.xaxis, panel.yaxis):
                axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.8g}"))
                axis.set_minor_formatter("")
        _latency(panels[0], table, rows, other_rows, limits)
        if ours:
            _throughput(panels[1], table, rows, flags, limits)
        figure.legend(
            handles=panels[0].get_legend_handles_labels()[0],
            loc="outside lower left",
            frameon=False,
            fontsize="small",
        )
        return to_svg(figure)
