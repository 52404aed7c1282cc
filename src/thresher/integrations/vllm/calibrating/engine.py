"""Calibration's engine on vLLM: its model code, paged cache, prefill chunks and ranks."""

import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from itertools import count
from typing import Any

import numpy as np

from thresher.calibration.chat import Branch, Decoding, Tree
from thresher.calibration.engine import NO_EXTRAS, Extras, Progress
from thresher.calibration.forecast import Batch
from thresher.calibration.samples import Sample
from thresher.errors import ThresherError, first_line
from thresher.integrations.vllm import compat
from thresher.integrations.vllm.calibrating.arguments import prepare_import
from thresher.integrations.vllm.options import Options
from thresher.policy.checkpoint import Policy
from thresher.policy.rule import DecodeScreen

FIXED = {"attention_backend": "CUSTOM", "enforce_eager": True, "speculative_config": None}
"""Python must run in every layer, one request and one model at a time."""

TREES_AT_ONCE = 32
"""Each branch is a whole prompt to vLLM, and those take host memory."""

TIMED_STEPS = 12
"""Tokens that a request generates, so that its decode steps can be timed."""

SHORT_PROMPT = 16


class VllmEngine:
    """See `calibration.engine.Engine` and `forecast.Timed`. `arguments` go to `vllm.LLM`."""

    def __init__(
        self,
        model: str,
        dense_backend: str | None,
        decode_screen: DecodeScreen,
        arguments: dict[str, Any],
    ) -> None:
        self.decode_screen = decode_screen
        compat.require()
        os.environ.update(
            Options(
                dense_backend=dense_backend, calibrating=True, decode_screen=decode_screen
            ).environment()
        )
        prepare_import()
        from vllm import LLM

        try:
            self._llm = LLM(model, **(arguments | FIXED))
        except (RuntimeError, TypeError, ValueError) as error:
            # The first line of pydantic's message only counts the errors.
            cause = ValueError(error.errors()[0]["msg"]) if hasattr(error, "errors") else error
            raise ThresherError(f"vLLM did not start: {first_line(cause)}") from None
        self._salts = map(str, count())
        self._cached: tuple[list[int], str] = [], ""  # the longest prompt timed, and its salt
        self._call("watch")

    def _call(self, method: str, *args: Any) -> list[Any]:
        return self._llm.collective_rpc("thresher", args=(method, *args))

    def _complete(
        self, trees: Sequence[Tree], decoding: Decoding, salt: str = ""
    ) -> list[list[list[int]]]:
        """Cached prefixes depend on the policy, so only calls with one `salt` share them."""
        from vllm import SamplingParams

        salt, requests, settings = salt or next(self._salts), [], []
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

    def serve(self, policy: Policy | None) -> str:
        self._cached = [], ""
        return self._call("serve_document", policy and policy.to_json())[0]

    def first_token_ms(self, prompt: list[int]) -> float:
        salt, began = next(self._salts), time.perf_counter()
        self._complete([Tree(prompt, [Branch(len(prompt), [], 1)])], Decoding(), salt)
        ms = 1e3 * (time.perf_counter() - began)
        if self._cached[0][: len(prompt)] != prompt:
            self._cached = prompt, salt
        return ms

    def _of_a_token(self, by_rank: Sequence[Any]) -> Any:
        """The ranks of a stage work side by side, and the stages one after another."""
        stages = self._llm.llm_engine.vllm_config.parallel_config.pipeline_parallel_size
        return (stages * np.mean(by_rank, 0)).tolist()

    def attention_ms(
        self, text: list[int], lengths: Sequence[int], requests: Sequence[int]
    ) -> dict[Batch, tuple[float, float]]:
        self._call("rehearse", "listen", lengths, TIMED_STEPS)
        branches = [Branch(length - TIMED_STEPS, [], TIMED_STEPS) for length in lengths]
        self._complete([Tree(text, branches)], Decoding(), self._cached[1])
        ranks = self._call("rehearse", "attention_ms", requests)
        times = [{(length, n): pair for length, n, *pair in rank} for rank in ranks]
        return {
            batch: tuple(self._of_a_token([rank[batch] for rank in times]))
            for batch in times[0]
            if all(batch in rank for rank in times)
        }

    def rest_ms(self, text: list[int], requests: int) -> float | None:
        """The prompts differ, since a step's time depends on how many experts they reach."""
        self._call("rehearse", "listen", (), 0, requests)
        starts = np.linspace(0, len(text) - SHORT_PROMPT, requests).astype(int).tolist()
        branches = [Branch(0, text[at : at + SHORT_PROMPT], TIMED_STEPS) for at in starts]
        self._complete([Tree([], branches)], Decoding())
        ranks = self._call("rehearse", "rest_ms")
        return None if None in ranks else self._of_a_token(ranks)

    def close(self) -> None:
        compat.shut_down(self._llm)
