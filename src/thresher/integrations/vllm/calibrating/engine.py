"""Calibration's engine on vLLM: its model code, paged cache, prefill chunks and ranks."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

from thresher.calibration.chat import Branch, Decoding, Tree
from thresher.calibration.engine import NO_EXTRAS, Extras, Progress
from thresher.calibration.samples import Sample
from thresher.errors import ThresherError, first_line
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.options import Options
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import DecodeScreen

FIXED = {"attention_backend": "CUSTOM", "enforce_eager": True, "speculative_config": None}
"""Python must run in every layer, one request and one model at a time."""

TREES_AT_ONCE = 32
"""Each branch is a whole prompt to vLLM, and those take host memory."""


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

    def _complete(self, trees: Sequence[Tree], decoding: Decoding) -> list[list[list[int]]]:
        """Cached prefixes are shared only within a call, since they depend on the policy."""
        from vllm import SamplingParams

        salt, requests, settings = next(self._salts), [], []
        for tree in trees:
            for branch in tree.branches:
                prompt = tree.trunk[: branch.at] + branch.tokens
                requests.append({"prompt_token_ids": prompt, "cache_salt": salt})
                settings.append(
                    SamplingParams(
                        temperature=decoding.temperature,
                        max_tokens=branch.max_tokens,
                        min_tokens=branch.max_tokens * decoding.endless,
                        stop_token_ids=list(decoding.stops),
                        ignore_eos=True,
                        detokenize=False,
                    )
                )
        outputs = iter(self._llm.generate(requests, settings, use_tqdm=False) if requests else ())

        def answer() -> list[int]:
            return [t for t in next(outputs).outputs[0].token_ids if t not in decoding.stops]

        return [[answer() for _ in tree.branches] for tree in trees]

    def run(
        self, sample: Sample, policy: Policy | None = None, extras: Extras = NO_EXTRAS
    ) -> list[dict[str, Any]]:
        self._call("begin", asdict(sample), policy and policy.to_json(), asdict(extras))
        # The last token is only ever a target, and its place is needed for the token sampled.
        self._complete([Tree(sample.tokens, [Branch(len(sample.tokens) - 1, [], 1)])], Decoding())
        return self._call("finish")

    def collected(self) -> list[list[dict[str, Any]]]:
        return self._call("collected")

    def forget(self) -> None:
        self._call("forget")

    def generate(
        self, trees: Sequence[Tree], decoding: Decoding, policy: Policy | None, progress: Progress
    ) -> list[list[list[int]]]:
        self._call("use_document", policy and policy.to_json())
        batches = [trees[i : i + TREES_AT_ONCE] for i in range(0, len(trees), TREES_AT_ONCE)]
        return [own for batch in progress(batches) for own in self._complete(batch, decoding)]

    def close(self) -> None:
        compat.shut_down(self._llm)
