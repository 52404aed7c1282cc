"""Tells the files that Thresher wrote, which `--out` may replace, from all others."""

import json
import re

from thresher.policy.record import FORMAT


def is_calibration(text: str) -> bool:
    """In our format or in ModelOpt's. A model's config that holds one is none."""
    try:
        document = json.loads(text)
        return FORMAT in (document.get("format"), document.get("thresher", {}).get("format"))
    except (AttributeError, RecursionError, ValueError):
        return False


def is_page(text: str) -> bool:
    start = r"<!doctype html>.{0,400}<title>(Thresher calibration|Operator tables: )"
    return bool(re.match(start, text, re.S))


def is_chart(text: str) -> bool:
    return bool(re.match(r"(<\?xml|<svg).*>prefill attention, speed-up<", text, re.S))
