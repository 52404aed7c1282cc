"""`thresher report`"""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from thresher.cli import options, ours, output
from thresher.collect import journal
from thresher.errors import ThresherError
from thresher.files import check_writable, write_text
from thresher.policy import checkpoint


def _holds_tables(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in (".yaml", ".yml")
    marked = (path / journal.NAME).exists() or any(path.glob("*.yaml"))
    return marked and not (path / "config.json").exists()


def _check_out(out: Path, what: str, sources: Iterable[Path]) -> None:
    for source in sources:
        if out.resolve() == source.resolve():
            raise ThresherError(f"the page would replace the {what} {source}; pass another --out")
    check_writable(out, ours.is_page)


def _calibration(path: Path, out: Path | None) -> dict[str, Any]:
    source = path / "config.json" if path.is_dir() else path
    policy = checkpoint.load(source)
    out = out or (Path("thresher-calibration.html") if path.is_dir() else path.with_suffix(".html"))
    _check_out(out, "calibration", [source])

    from thresher.report.page import calibration_page

    write_text(out, calibration_page(policy))
    return {"report": str(out)}


def _tables(path: Path, other_path: Path | None, out: Path, as_json: bool) -> dict[str, Any]:
    from thresher.collect import checks
    from thresher.collect.collection import read_collection
    from thresher.report.tables_page import overview, tables_page

    collection = read_collection(path)
    other = read_collection(other_path) if other_path else None
    for each in filter(None, (collection, other)):
        _check_out(out, "collection's", [*each.files, each.system.with_name(journal.NAME)])
    flags = checks.flags(collection)
    comparisons = checks.compare(collection, other) if other else {}
    write_text(out, tables_page(collection, flags, other, comparisons))
    if not as_json:
        print(f"{collection}, beside {other}" if other else collection)
        output.print_table(*overview(collection, flags, comparisons))
    if other and not comparisons:
        output.note("The two collections have no case in common.")
    return {
        "report": str(out),
        "rows": {name: len(rows) for name, rows in collection.tables.items()},
        "flags": [asdict(flag) for flag in flags],
        "comparison": {name: asdict(comparison) for name, comparison in comparisons.items()},
    }


def command(
    source: Annotated[
        Path,
        typer.Argument(
            help="A calibration file, a model's folder, a folder of tables or its system file."
        ),
    ],
    compare: Annotated[Path | None, typer.Option(help="Other tables, to show beside.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="The page to write. Default: beside a calibration file, else here."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Draw a calibration, or collected tables, as one self-contained HTML page."""
    if _holds_tables(source):
        result = _tables(source, compare, out or Path("thresher-tables.html"), as_json)
    elif compare:
        raise ThresherError(f"--compare is for folders of tables, and {source} is none")
    else:
        result = _calibration(source, out)
    if as_json:
        output.print_json(result)
    else:
        print(f"Wrote {result['report']}")
