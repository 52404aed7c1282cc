"""A calibration's charts, as SVG."""

import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator, PercentFormatter

from thresher.policy.calibration import Calibration
from thresher.policy.curve import OFF
from thresher.policy.record import Quality, Record
from thresher.policy.rule import Phase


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


def _point(row: Quality, phase: Phase) -> tuple[float, float]:
    return getattr(row, f"{phase}_sparsity"), getattr(row, f"{phase}_kl")


def quality_against_sparsity(record: Record) -> str:
    figure, axes = new_figure(len(Phase))
    lengths = sorted({row.length for row in record.quality + record.trials})
    for panel, phase in zip(axes, Phase, strict=True):
        for number, length in enumerate(lengths):
            colour = f"C{number}"
            tried = sorted(_point(row, phase) for row in record.trials if row.length == length)
            panel.plot(*np.reshape(tried, (-1, 2)).T, ".-", color=colour, label=f"{length} tokens")
            for row in (row for row in record.quality if row.length == length):
                panel.plot(
                    *_point(row, phase), "*", color=colour, markersize=13, markeredgecolor="k"
                )
        panel.plot(
            [], [], "*", color="w", markersize=13, markeredgecolor="k", label="chosen, held out"
        )
        if record.goal.max_kl:
            panel.axhline(record.goal.max_kl, color="grey", linestyle="--", label="budget")
        panel.set(title=phase.capitalize(), xlabel="tiles skipped", xlim=(0, 1))
        panel.set_ylim(bottom=0)
        panel.xaxis.set_major_formatter(PercentFormatter(1))
    axes[0].set_ylabel("KL from dense, nats per token")
    axes[0].legend(frameon=False, fontsize="small", loc="lower left")
    return to_svg(figure)


def by_length(quality: Sequence[Quality]) -> str:
    figure, (sparsity, kl, recall) = new_figure(3, 3.0)
    lengths = [row.length for row in quality]
    for phase in Phase:
        skipped, kls = np.array([_point(row, phase) for row in quality]).T
        sparsity.plot(lengths, skipped, "o-", label=phase)
        kl.plot(lengths, kls, "o-", label=phase)
    recall.plot(lengths, [row.recall for row in quality], "o-", color="C2", label="sparse")
    recall.plot(lengths, [row.dense_recall for row in quality], "x--", color="grey", label="dense")
    for panel, title in ((sparsity, "Tiles skipped"), (kl, "KL from dense"), (recall, "Recall")):
        panel.set(title=title, xlabel="tokens", xscale="log", xticks=lengths)
        panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value / 1024:.3g}K"))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.set_ylim(0, 1.2 * panel.get_ylim()[1] if panel is kl else 1.05)
        panel.legend(frameon=False, fontsize="small")
    for panel in (sparsity, recall):
        panel.yaxis.set_major_formatter(PercentFormatter(1))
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
