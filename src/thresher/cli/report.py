"""`thresher report`"""

from pathlib import Path
from typing import Annotated

import typer

from thresher.cli import options, output
from thresher.errors import ThresherError
from thresher.files import check_writable, write_text
from thresher.policy import checkpoint


def command(
    calibration: Annotated[Path, typer.Argument(help="A calibration file, or a model's folder.")],
    out: Annotated[
        Path | None, typer.Option(help="The page to write. Default: beside the calibration.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Draw a calibration as one self-contained HTML page."""
    source = calibration / "config.json" if calibration.is_dir() else calibration
    policy = checkpoint.load(source)
    out = out or (
        Path("thresher-calibration.html") if calibration.is_dir() else source.with_suffix(".html")
    )
    if out.resolve() == source.resolve():
        raise ThresherError(f"the page would replace the calibration {source}; pass another --out")
    check_writable(out)

    from thresher.report.page import calibration_page

    write_text(out, calibration_page(policy))
    if as_json:
        output.print_json({"report": str(out)})
    else:
        print(f"Wrote {out}")
