"""Shows every layer of the one request to an active recorder, and else serves as usual."""

from typing import Any

from torch import Tensor

from thresher.calibration import replay
from thresher.integrations.vllm.calibrating.worker import CalibratingWorker
from thresher.integrations.vllm.serving.backend import Builder, Impl, batch_of


class CalibratingBuilder(Builder):
    worker: CalibratingWorker

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        if not self.worker.recorder.active:
            metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
            if rehearsal := self.worker.rehearsal:
                metadata.decoded = rehearsal.note_batch(self, common_attn_metadata)
            return metadata
        metadata = self.dense_type.build(self, common_prefix_len, common_attn_metadata, fast_build)
        batch = batch_of(common_attn_metadata)
        (request,) = batch.requests()
        self.worker.chunk = request.kv_len - request.q_len, request.kv_len
        metadata.recorded_pages = batch.page_table[0]
        return metadata


class CalibratingImpl(Impl):
    worker_type = CalibratingWorker
    worker: CalibratingWorker

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        own, worker, pages = self.own, self.worker, getattr(attn_metadata, "recorded_pages", None)
        if rehearsal := worker.rehearsal:
            if layer in rehearsal.muted:
                return output.zero_()
            rehearsal.note_layer(layer, query, getattr(attn_metadata, "decoded", ()))
        if pages is not None and own.obstacle is None:
            start, end = worker.chunk
            q, kv = own.inputs(layer, query[: end - start], kv_cache, output.dtype)
            seen = replay.Layer(own.index, layer.layer_name, worker.heads_of(own))
            if worker.recorder.attend(seen, q, kv, pages, start, own.softmax, output):
                return output
        return super().forward(
            layer, query, key, value, kv_cache, attn_metadata, output, *args, **kwargs
        )
