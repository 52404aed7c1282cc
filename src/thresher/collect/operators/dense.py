"""vLLM's attention layer on the backend that vLLM picks: the cache's update, then attention."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from vllm.model_executor.layers.attention import Attention

from thresher.collect.operators.engine import LLAMA, load
from thresher.collect.operators.step import Allocate, engine_for, step
from thresher.collect.operators.values import gaussian
from thresher.collect.operators.workload import Workload, copies
from thresher.collect.tables import Case
from thresher.collect.work import BYTES


@contextmanager
def prepare(allocate: Allocate, case: Case) -> Iterator[Workload]:
    key = case.key
    heads, kv_heads, head_dim = key["num_heads"], key["num_key_value_heads"], key["head_dim"]
    document = LLAMA | {
        "hidden_size": heads * head_dim,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
    }
    with engine_for(key, document) as config:
        build = partial(
            Attention,
            heads,
            head_dim,
            head_dim**-0.5,
            kv_heads,
            cache_config=config.cache_config,
            per_layer_sliding_window=key["window_size"] or None,
        )
        values = key["batch_size"] * (key["isl"] + key["step"]) * 2 * kv_heads * head_dim
        layers = [
            load(config, partial(build, prefix=f"model.layers.{number}.self_attn.attn"))
            for number in range(copies(int(values * BYTES[key["kv_cache_dtype"]])))
        ]
        with step(config, key, allocate) as positions:
            qkv = [
                gaussian(len(positions), count * head_dim, seed=seed)
                for seed, count in enumerate((heads, kv_heads, kv_heads), 1)
            ]
            calls = [partial(layer, *qkv) for layer in layers]
            yield Workload(calls, layers[0].get_attn_backend().get_name())
