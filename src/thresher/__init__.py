"""Sparse attention for long-context LLM serving.

Names load on first use, so that importing the package imports no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from wrapt import register_post_import_hook

from thresher.errors import ThresherError

if TYPE_CHECKING:
    from thresher import dsa
    from thresher.attention.api import SparseAttention
    from thresher.attention.functional import paged_attention
    from thresher.attention.stats import TileStats
    from thresher.integrations.transformers import use_calibration

__version__ = "0.1.0"
__all__ = [
    "SparseAttention",
    "ThresherError",
    "TileStats",
    "dsa",
    "paged_attention",
    "use_calibration",
]

_HOMES = {
    "SparseAttention": "thresher.attention.api",
    "TileStats": "thresher.attention.stats",
    "paged_attention": "thresher.attention.functional",
    "use_calibration": "thresher.integrations.transformers",
}


def __getattr__(name: str) -> object:
    if name == "dsa":
        return import_module("thresher.dsa")
    if name not in _HOMES:
        raise AttributeError(f"module 'thresher' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


# transformers has no entry point for attention functions. This offers
# attn_implementation="thresher" as soon as its models are imported, and never imports them itself.
register_post_import_hook(
    lambda _: import_module("thresher.integrations.registration"), "transformers.modeling_utils"
)
