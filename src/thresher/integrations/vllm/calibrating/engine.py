"""Calibration's engine on vLLM: its model code, paged cache, prefill chunks and ranks."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

from thresher.calibration.engine import NO_EXTRAS, Extras
from thresher.calibration.samples import Sample
from thresher.errors import ThresherError, first_line
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.options import Options
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import DecodeScreen

FIXED = {"attention_backend": "CUSTOM", "enforce_eager": True, "speculative_config": None}
"""Python must run in every layer, one request and one model at a time."""


class VllmEngine:
    """See `calibration.engine.Engine`. `arguments` go to `vllm.LLM`."""

    def __init__(
        self, model: str, dense_backend: str, decode_screen: DecodeScreen, arguments: dict[str, Any]
    ) -> None:
        self.decode_screen = decode_screen
        compat.require()
        os.environ.update(
            Options(
                dense_backend=dense_backend, calibrating=True, decode_screen=decode_screen
            ).environment()
        )
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # CUDA may be in use here
        from vllm import LLM

        try:
            self._llm = LLM(model, **(arguments | FIXED))
        except (RuntimeError, TypeError, ValueError) as error:
            raise ThresherError(f"vLLM did not start: {first_line(error)}") from None
        self._salts = map(str, count())
        self._call("watch")

    def _call(self, method: str, *args: Any) -> list[Any]:
        return self._llm.collective_rpc("thresher", args=(method, *args))

    def _complete(
        self, prompts: Sequence[list[int]], max_tokens: int, salt: str
    ) -> list[list[int]]:
        """Cached prefixes are shared only under one `salt`, since they depend on the policy."""
        from vllm import SamplingParams

        greedy = SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False
        )
        requests = [{"prompt_token_ids": prompt, "cache_salt": salt} for prompt in prompts]
        outputs = self._llm.generate(requests, greedy, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    def run(
        self, sample: Sample, policy: Policy | None = None, extras: Extras = NO_EXTRAS
    ) -> list[dict[str, Any]]:
        self._call("begin", asdict(sample), policy and policy.to_json(), asdict(extras))
        # The last token is only ever a target, and its place is needed for the token sampled.
        self._complete([sample.tokens[:-1]], 1, next(self._salts))
        return self._call("finish")

    def collected(self) -> list[list[dict[str, Any]]]:
        return self._call("collected")

    def forget(self) -> None:
        self._call("forget")

    def generate(
        self, prompts: Sequence[list[int]], max_tokens: int, policy: Policy | None
    ) -> list[list[int]]:
        self._call("use_document", policy and policy.to_json())
        return self._complete(prompts, max_tokens, next(self._salts))

    def close(self) -> None:
        compat.shut_down(self._llm)
