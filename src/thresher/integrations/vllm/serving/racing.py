"""Races our kernels against vLLM's FlashAttention once, and keeps the result on disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from vllm import __version__ as vllm_version
from vllm import envs
from vllm.logger import init_logger

from thresher import __version__
from thresher.attention.call import Spec
from thresher.attention.race import Race, most_keys
from thresher.errors import ThresherError
from thresher.files import read_json, write_json
from thresher.paging.batch import RaggedBatch
from thresher.paging.cache import PagedKV
from thresher.policy.calibration import Calibration
from thresher.policy.lead import Lead
from thresher.policy.routing import Routing
from thresher.validation import convert

logger = init_logger("vllm.thresher")

FORMAT = {"format": "thresher-race", "version": 4}

GRAPH_SPLITS = 32
"""What vLLM allows FlashAttention 3 in decode."""


def flash_attention(q: Tensor, kv: PagedKV, batch: RaggedBatch) -> Callable[[], object]:
    """As vLLM calls it in a layer, with the step's schedule made beforehand."""
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    (tokens, heads, head_dim), count = q.shape, batch.num_requests
    rows, length = tokens // count, batch.page_table.shape[1] * kv.page_size
    own = {"fa_version": get_flash_attn_version(head_size=head_dim), "out": torch.empty_like(q)}
    if own["fa_version"] == 3:
        own["num_splits"] = GRAPH_SPLITS * (rows <= GRAPH_SPLITS)
        own["scheduler_metadata"] = get_scheduler_metadata(
            *(count, rows, length, heads, kv.num_kv_heads, head_dim, batch.kv_lens, kv.k.dtype),
            cu_seqlens_q=batch.cu_seqlens_q,
            page_size=kv.page_size,
            causal=True,
            num_splits=own["num_splits"],
        )
    if kv.k_scale is not None:
        own |= {f"{side}_descale": kv.k_scale.expand(count, -1) for side in "qkv"}
    given = q.to(kv.k.dtype), kv.k, kv.v, rows, batch.cu_seqlens_q, length
    pages = {"seqused_k": batch.kv_lens, "block_table": batch.page_table}
    return partial(flash_attn_varlen_func, *given, **pages, causal=True, **own)


def _file(spec: Spec, routing: Routing, policy: Calibration, *sizes: int) -> Path:
    """Named by all that the result depends on."""
    versions = __version__, vllm_version, torch.__version__, torch.cuda.get_device_name(spec.device)
    work = spec._replace(device=torch.device("cuda")), routing, sizes
    chosen = [(band.length, band.chosen) for band in policy.bands]
    name = hashlib.sha256(repr((FORMAT, versions, work, chosen)).encode()).hexdigest()[:32]
    return Path(envs.VLLM_CACHE_ROOT, "thresher", f"race-{name}.json")


def lead(
    spec: Spec, routing: Routing, policy: Calibration, layers: int, graphed: int
) -> Lead | None:
    """None if the race could not be run."""
    path = _file(spec, routing, policy, layers, graphed)
    with suppress(ThresherError):
        return convert(read_json(path), Lead)
    try:
        everywhere = replace(routing, min_prefill_len=1, min_decode_len=1)
        race = Race(spec, everywhere, policy.sparsity_at, flash_attention, layers=layers)
        width = spec.capacity.num_q_heads * spec.capacity.head_dim
        sizes = spec.capacity[3:], most_keys(spec), layers, width, graphed
        found = Lead.find(race.times, routing, *sizes)
    except Exception as error:
        logger.warning("Thresher could not race its kernels, and routes by estimates: %s", error)
        return None
    with suppress(OSError, ThresherError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, FORMAT | asdict(found))
    return found
