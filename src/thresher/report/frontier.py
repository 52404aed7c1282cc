"""The chart of speed-up against KL."""

from collections.abc import Sequence

from thresher.bench.frontier import Point
from thresher.report.charts import new_figure, to_svg


def speed_against_kl(points: Sequence[Point], title: str) -> str:
    figure, (panel,) = new_figure(1, height=4)
    for rule in dict.fromkeys(point.rule for point in points):
        own = [point for point in points if point.rule == rule]
        panel.plot([p.kl for p in own], [p.speedup for p in own], "o-", label=rule)
        for point in (point for point in own if point.sparsity is not None):
            place = point.kl, point.speedup
            panel.annotate(
                f"{point.sparsity:.0%}", place, (-6, 7), textcoords="offset points", ha="center"
            )
    panel.axhline(1, color="grey", linestyle="--", label=points[0].peer)
    panel.set(
        xscale="log", xlabel="KL from dense, nats per token", ylabel="prefill attention, speed-up"
    )
    panel.set_title(title, parse_math=False)
    panel.set_ylim(0, 1.15 * max(1, *(point.speedup for point in points)))
    panel.legend(frameon=False, title="labels: share skipped", alignment="left")
    return to_svg(figure)
