"""`--prompts-file`, as the commands read it."""

from pathlib import Path

from thresher.calibration.prompts import reading
from thresher.calibration.selection import CHARACTERS_PER_TOKEN
from thresher.cli import output
from thresher.errors import ThresherError


def read(path: Path | None, field: str | None, max_len: int | None) -> reading.Prompts | None:
    """With `max_len`, a sample of the prompts that come closest to it, and else all."""
    if path is None:
        if field:
            raise ThresherError("--prompt-field needs --prompts-file")
        return None
    return reading.read(path, field, max_len and max_len * CHARACTERS_PER_TOKEN, output.note)
