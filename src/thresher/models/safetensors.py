"""The size of a checkpoint's weights, from the headers of its safetensors files."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from thresher.errors import ThresherError
from thresher.files import read_json
from thresher.validation import reading

MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""


class Stored(NamedTuple):
    """A tensor. `floats` counts its elements if loading casts them to the model's type."""

    name: str
    size: int
    floats: int


def _files(folder: Path) -> list[Path]:
    """As in vLLM an index decides, since a folder may hold the same weights twice."""
    found, index = sorted(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
    if found and index.is_file():
        with reading(index):
            return sorted({folder / name for name in read_json(index)["weight_map"].values()})
    found = [path for path in found if path.name.startswith("model")] or found
    for path in found:
        if (shard := re.search(r"-of-(\d+)$", path.stem)) and int(shard[1]) > len(found):
            raise ThresherError(f"{folder} holds {len(found)} of {int(shard[1])} safetensors files")
    return found


def stored_tensors(folder: Path) -> Iterator[Stored]:
    """Nothing if the folder has no weights. Raises if they are incomplete or damaged."""
    for path in _files(folder):
        try:
            with path.open("rb") as stream:
                length = int.from_bytes(stream.read(8), "little")
                if length > MAX_HEADER_BYTES:
                    raise ThresherError(f"{path} is not a safetensors file")
                header = stream.read(length)
        except OSError as error:
            raise ThresherError(f"cannot read {path}: {error.strerror}") from None
        with reading(path):
            for name, entry in json.loads(header).items():
                if name != "__metadata__":
                    start, end = entry["data_offsets"]
                    cast = entry["dtype"] in ("F32", "F16", "BF16") and "scale" not in name
                    yield Stored(name, end - start, math.prod(entry["shape"]) * cast)
