"""A calibration's charts, as SVG."""

import io
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from thresher.policy.calibration import Calibration
from thresher.policy.curve import OFF, Floats
from thresher.policy.record import Quality, Record
from thresher.policy.rule import Phase
from thresher.policy.speed import Speed

TRIED: dict[str, Any] = {"marker": ".", "elinewidth": 0.6}
CHOSEN: dict[str, Any] = {"marker": "*", "markersize": 13, "markeredgecolor": "k", "zorder": 3}
BUDGET: dict[str, Any] = {"color": "grey", "linestyle": "--"}


def new_figure(panels: int, height: float = 3.4) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(9.6, height), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def to_svg(figure: Figure) -> str:
    stream = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "thresher"}):
        figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    return stream.getvalue()


def _points(rows: Iterable[Quality], phase: Phase) -> Floats:
    """Rows of sparsity, KL and its standard error."""
    name = f"{phase}_kl"
    points = [(getattr(r, f"{phase}_sparsity"), getattr(r, name), r.error(name)) for r in rows]
    return np.reshape(points, (-1, 3))


def _over_lengths(panel: Axes, title: str, lengths: Sequence[int]) -> None:
    panel.set(title=title, xlabel="tokens", xscale="log", xticks=lengths)
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value / 1024:.3g}K"))
    panel.xaxis.set_minor_locator(NullLocator())


def quality_against_sparsity(record: Record) -> str:
    figure, axes = new_figure(len(Phase), 4.2)
    lengths = sorted({row.length for row in record.quality + record.trials})
    for panel, phase in zip(axes, Phase, strict=True):
        for number, length in enumerate(lengths):
            for rows, style in (record.trials, TRIED), (record.quality, CHOSEN):
                points = _points((row for row in rows if row.length == length), phase)
                points = points[points[:, 1] > 0]  # a logarithmic axis has no 0
                panel.errorbar(*points[points[:, 0].argsort()].T, color=f"C{number}", **style)
        if record.goal.max_kl:
            panel.axhline(record.goal.max_kl, **BUDGET)
        panel.set(title=phase.capitalize(), xlabel="tiles skipped")
        panel.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
        panel.xaxis.set_major_formatter(PercentFormatter(1))
        if panel.dataLim.ymax > 0:
            panel.set_yscale("log")
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            panel.yaxis.set_minor_locator(NullLocator())
    axes[0].set_ylabel("KL from dense, nats per token")
    keys = [Line2D([], [], color=f"C{n}", label=f"{size} tokens") for n, size in enumerate(lengths)]
    keys.append(Line2D([], [], color="w", label="chosen, held out", **CHOSEN))
    keys += [Line2D([], [], label="budget", **BUDGET)] * bool(record.goal.max_kl)
    figure.legend(handles=keys, frameon=False, fontsize="small", loc="outside right upper")
    return to_svg(figure)


def by_length(quality: Sequence[Quality]) -> str:
    figure, (sparsity, kl, recall) = new_figure(3, 3.0)
    lengths = [row.length for row in quality]
    for phase in Phase:
        skipped, kls, errors = _points(quality, phase).T
        sparsity.plot(lengths, skipped, "o-", label=phase)
        kl.errorbar(lengths, kls, errors, fmt="o-", capsize=3, label=phase)
    recall.plot(lengths, [row.recall for row in quality], "o-", color="C2", label="sparse")
    recall.plot(lengths, [row.dense_recall for row in quality], "x--", color="grey", label="dense")
    for panel, title in ((sparsity, "Tiles skipped"), (kl, "KL from dense"), (recall, "Recall")):
        _over_lengths(panel, title, lengths)
        panel.set_ylim(0, 1.3 * panel.get_ylim()[1] if panel is kl else 1.05)
        panel.legend(frameon=False, fontsize="small")
    for panel in (sparsity, recall):
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    return to_svg(figure)


def speed_by_length(speed: Speed) -> str:
    figure, (panel,) = new_figure(1, 3.0)
    series = {"first token": list(speed.first_token)}
    for gain in sorted(speed.output_token, key=lambda gain: gain.requests):
        series.setdefault(f"output token, {gain.requests} at once", []).append(gain)
    for label, gains in series.items():
        lengths, speedups, errors = np.array([(g.length, g.speedup, g.error) for g in gains]).T
        panel.errorbar(lengths, speedups, errors, fmt="o-", capsize=3, label=label)
    panel.axhline(1, label="stock vLLM", **BUDGET)
    _over_lengths(panel, "", [gain.length for gain in speed.first_token])
    panel.set(ylabel="speed-up", ylim=(0, None))
    figure.legend(frameon=False, fontsize="small", loc="outside right upper")
    return to_svg(figure)


def heat_map(calibration: Calibration) -> str:
    """The thresholds at the longest length."""
    tables = calibration.log2_thresholds
    figure, axes = new_figure(len(tables), 4.4)
    colours = matplotlib.colormaps["viridis"].with_extremes(bad="lightgrey")
    for panel, (phase, table) in zip(axes, tables.items(), strict=True):
        values = np.ma.masked_less_equal(table[-1], OFF)
        image = panel.imshow(
            values, cmap=colours, vmin=-14, vmax=0, aspect="auto", interpolation="none"
        )
        panel.set(title=phase.capitalize(), xlabel="query head", ylabel="layer")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, ax=list(axes), label="log2 of the threshold", extend="min")
    return to_svg(figure)
