"""What `--attention-backend CUSTOM` names if no variable had turned Thresher on at vLLM's start."""

from typing import Any, ClassVar

from vllm.v1.attention.backends.registry import AttentionBackendEnum

from thresher.integrations.vllm.options import Options
from thresher.integrations.vllm.selection import over

_dense = AttentionBackendEnum[Options.current().dense_backend or "FLASH_ATTN"].get_class()
_Backend: Any = over(_dense)


class CustomBackend(_Backend):
    """vLLM finds it by its name in this module."""

    is_thresher: ClassVar[bool] = True
