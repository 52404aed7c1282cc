"""A calibration as one HTML page that loads nothing else."""

import base64

from jinja2 import Environment, PackageLoader

from thresher.policy.calibration import Calibration
from thresher.policy.checkpoint import Policy
from thresher.report import charts, table, verdict


def render(template: str, **values: object) -> str:
    environment = Environment(loader=PackageLoader("thresher.report", ""), autoescape=True)
    return environment.get_template(template).render(values)


def image_source(svg: str) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def calibration_page(policy: Policy) -> str:
    record, sections = policy.record, []
    speed = record.speed if record else None
    if record and record.trials:
        caption = (
            "Each dot is a setting measured on the tuning text, with one standard error. Decode "
            "follows a sparse prefill."
        )
        chart = charts.quality_against_sparsity(record)
        sections.append(("What other budgets would skip", caption, chart))
    if record and record.quality:
        sections.append(("By length", "On held-out text.", charts.by_length(record.quality)))
    if isinstance(policy, Calibration):
        caption = (
            f"At {policy.bands[-1].length} tokens. A brighter head skips tiles of a higher score; "
            "a grey one skips none."
        )
        sections.append(("Thresholds by layer and head", caption, charts.heat_map(policy)))
    return render(
        "calibration.html",
        policy=policy,
        record=record,
        verdict=[verdict.quality(record), verdict.gain(speed)] if record else [],
        provenance=verdict.provenance(record) if record else {},
        speed=speed,
        speed_table=speed and table.speed_table(speed),
        speed_chart=speed and image_source(charts.speed_by_length(speed)),
        headers=table.HEADERS,
        rows=[table.cells(row) for row in record.quality] if record else [],
        charts=[(title, caption, image_source(svg)) for title, caption, svg in sections],
    )
