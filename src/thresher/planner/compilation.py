"""What vLLM's flags say of torch.compile and of CUDA graphs."""

from typing import NamedTuple

from thresher.errors import ThresherError
from thresher.models.fields import Fields
from thresher.planner.settings import MAX_TOKENS, EngineSettings
from thresher.validation import count, named

_SIZES, _LARGEST = "cudagraph_capture_sizes", "max_cudagraph_capture_size"
MODELLED = ("mode", "level", "cudagraph_mode", _SIZES, _LARGEST)
"""The keys of `--compilation-config` that a plan follows."""

_MODES = {
    "none": (False, False),
    "piecewise": (True, False),
    "full": (False, True),
    "full_decode_only": (False, True),
    "full_and_piecewise": (True, True),
}


class Compilation(NamedTuple):
    compiles: bool
    piecewise: bool  # graphs for mixed batches, between the attention layers
    whole: bool  # graphs for batches that only decode
    sizes: tuple[int, ...] = ()  # of the batches that are captured, if they were chosen
    largest: int = 0


def read_compilation(settings: EngineSettings) -> Compilation:
    if settings.enforce_eager:
        return Compilation(False, False, False)
    config = Fields(settings.compilation_config or {})
    with named("--compilation-config"):
        level = config.read("mode" if "mode" in config.values else "level", str | int)
        compiles = level is None or str(level).lower() not in ("0", "none")
        chosen = config.read("cudagraph_mode", str | int)
        mode = "full_and_piecewise" if chosen is None else str(chosen).lower()
        mode = {"0": "none", "1": "piecewise", "2": "full"}.get(mode, mode)
        if mode not in _MODES:
            raise ThresherError(f"cudagraph_mode must be one of {', '.join(_MODES)}; got {mode!r}")
        sizes = (count(n, _SIZES, high=MAX_TOKENS) for n in config.read(_SIZES, list[int]) or ())
        largest = settings.max_cudagraph_capture_size or config.optional(_LARGEST)
        piecewise, whole = _MODES[mode]
        return Compilation(
            compiles, piecewise and compiles, whole, tuple(sorted({*sizes})), largest
        )
