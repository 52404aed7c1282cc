"""Offers `attn_implementation="thresher"` to transformers.

It is imported in the middle of whatever imports transformers' models, perhaps a half-loaded module
of ours, so the functions it registers look theirs up only when called.
"""

from typing import Any

from transformers.masking_utils import AttentionMaskInterface
from transformers.modeling_utils import AttentionInterface


def _attention(*args: Any, **kwargs: Any) -> Any:
    from thresher.integrations.transformers import attention_forward

    return attention_forward(*args, **kwargs)


def _mask(*args: Any, **kwargs: Any) -> Any:
    from thresher.integrations.transformers import make_mask

    return make_mask(*args, **kwargs)


AttentionInterface.register("thresher", _attention)
AttentionMaskInterface.register("thresher", _mask)
