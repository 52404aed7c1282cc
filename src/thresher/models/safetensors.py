"""The size of a checkpoint's weights, from the headers of its safetensors files."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from thresher.errors import ThresherError
from thresher.files import read_json
from thresher.models.fields import Fields
from thresher.validation import convert, named

if TYPE_CHECKING:
    from huggingface_hub.utils import SafetensorsFileMetadata

_Extent = tuple[list[int], tuple[int, int]]
"""A tensor's shape, and its first and last offset."""


class Stored(NamedTuple):
    """A tensor. `floats` counts its elements if loading casts them to the model's type."""

    name: str
    size: int
    floats: int


def _files(folder: Path) -> list[Path]:
    """As in vLLM an index decides, since a folder may hold the same weights twice."""
    found, index = sorted(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
    if found and index.is_file():
        document = Fields(read_json(index))
        with named(index):
            shards = document.require("weight_map", dict[str, str]).values()
        return sorted({folder / name for name in shards})
    found = [path for path in found if path.name.startswith("model")] or found
    for path in found:
        if (shard := re.search(r"-of-(\d+)$", path.stem)) and int(shard[1]) > len(found):
            raise ThresherError(f"{folder} holds {len(found)} of {int(shard[1])} safetensors files")
    return found


def _tensors(header: "SafetensorsFileMetadata") -> Iterator[Stored]:
    for name, tensor in header.tensors.items():
        shape, (start, end) = convert((tensor.shape, tensor.data_offsets), _Extent)
        cast = tensor.dtype in ("F32", "F16", "BF16") and "scale" not in name
        yield Stored(name, end - start, math.prod(shape) * cast)


def hub_tensors(model: str, revision: str | None) -> Iterator[Stored]:
    """Of a model on the Hub, of whose files only the headers are downloaded."""
    import huggingface_hub as hub

    try:
        headers = hub.get_safetensors_metadata(model, revision=revision).files_metadata
    except Exception as error:  # the errors of its HTTP client share no base with its own
        raise ThresherError(
            f"the Hugging Face Hub gave no safetensors of {model} ({type(error).__name__})"
        ) from None
    for header in headers.values():
        yield from _tensors(header)


def stored_tensors(folder: Path) -> Iterator[Stored]:
    """Nothing if the folder has no weights. Raises if they are incomplete or damaged."""
    for path in _files(folder):
        from huggingface_hub import parse_local_safetensors_file_metadata
        from huggingface_hub.errors import SafetensorsParsingError

        try:
            header = parse_local_safetensors_file_metadata(path)
        except OSError as error:
            raise ThresherError(f"cannot read {path}: {error.strerror}") from None
        # The parser lets the last three through for a header that is JSON of another shape.
        except (SafetensorsParsingError, AttributeError, TypeError, ValueError):
            raise ThresherError(f"{path} is cut short or is not a safetensors file") from None
        with named(path):
            yield from _tensors(header)
