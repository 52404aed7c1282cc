"""Sparse attention for long-context LLM serving.

Names load on first use, so that importing the package imports no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from thresher.errors import ThresherError

if TYPE_CHECKING:
    from thresher.skip.attention import paged_attention
    from thresher.skip.stats import TileStats

__version__ = "0.1.0"
__all__ = ["ThresherError", "TileStats", "paged_attention"]

_HOMES = {"paged_attention": "thresher.skip.attention", "TileStats": "thresher.skip.stats"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'thresher' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
