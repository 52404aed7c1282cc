"""A client of a running vLLM server with Thresher on. It needs no file of the model."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from thresher.calibration.live import Token
from thresher.calibration.prompts.prompt import Conversation, Message, Prompt, TokenIds
from thresher.errors import ThresherError, first_line
from thresher.integrations.vllm import canary, metrics
from thresher.policy.rule import Phase

TIMEOUT_S = 600
LISTED_TOKENS = 20
"""The most log-probabilities that vLLM gives by default."""

LOOPBACK = "localhost", "127.0.0.1", "::1"
REQUEST_FIELDS = "tools", "add_generation_prompt", "continue_final_message"
"""The options of a chat template that are fields of the request itself."""


def _as_sent(message: Message) -> Message:
    """A template gets a tool call's arguments as an object, and a server as a string."""

    def sent(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"])
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(sent, calls))} if calls else message


def _complaint(body: bytes) -> str:
    try:
        error = json.loads(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)[:300]
    except (ValueError, LookupError, TypeError):
        return body[:100].decode(errors="replace")


def _token_id(name: str) -> int:
    return int(name.removeprefix("token_id:"))


class Client:
    """See `calibration.live.Server` and `calibration.texts.Encoder`.

    Without `model`, it asks the first one that the server lists.
    """

    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        if not re.fullmatch(r"https?://[^\s/@?#]+[^\s?#]*", url):
            raise ThresherError(f"--url must be such as http://localhost:8000; got {url}")
        self.url, self._api_key = url.rstrip("/").removesuffix("/v1"), api_key
        with self._understanding("/v1/models"):
            is_local = urlsplit(url).hostname in LOOPBACK
            self._opener = build_opener(ProxyHandler({} if is_local else None))
            cards = self._json("/v1/models")["data"]
            names = {card.get("root"): card["id"] for card in reversed(cards)}
            names |= {None: cards[0]["id"]} | {card["id"]: card["id"] for card in cards}
        if model not in names:
            served = ", ".join(card["id"] for card in cards)
            raise ThresherError(f"{self.url} serves {served}, and not {model}")
        self.model: str = names[model]

    @contextmanager
    def _understanding(self, path: str) -> Iterator[None]:
        """Turns whatever goes wrong with a request or its answer into one line."""
        where = self.url + path
        try:
            yield
        except ThresherError:
            raise
        except HTTPError as error:
            reason = "pass its --api-key" if error.code == 401 else _complaint(error.read())
            raise ThresherError(f"{where} answered {error.code}: {reason}") from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", None) or first_line(error)
            raise ThresherError(f"no answer from {where}: {cause}") from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise ThresherError(f"{where} does not answer as vLLM does") from None

    def _open(self, path: str, body: dict[str, Any] | None = None) -> Any:
        data = body and json.dumps({"model": self.model} | body).encode()
        request = Request(self.url + path, data or None, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        return self._opener.open(request, timeout=TIMEOUT_S)

    def _json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with self._open(path, body) as response:
            return json.load(response)

    def _tokenize(self, field: str = "tokens", **body: Any) -> Any:
        with self._understanding("/tokenize"):
            return self._json("/tokenize", body)[field]

    @cached_property
    def max_len(self) -> int:
        return self._tokenize("max_model_len", prompt="a")

    @cached_property
    def prefix(self) -> list[int]:
        opened = self.encode_prompt("a")
        return opened[: opened.index(self.encode("a")[0])]

    def encode(self, text: str) -> list[int]:
        return self._tokenize(prompt=text, add_special_tokens=False)

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, TokenIds):
            return list(prompt)
        if isinstance(prompt, str):
            return self._tokenize(prompt=prompt)
        options = dict(prompt.options) if isinstance(prompt, Conversation) else {}
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        fields = {name: options.pop(name) for name in REQUEST_FIELDS if name in options}
        messages = list(map(_as_sent, prompt))
        return self._tokenize(messages=messages, chat_template_kwargs=options or None, **fields)

    def answer(self, prompt: list[int], max_tokens: int, salt: str, *, dense: bool) -> list[Token]:
        body = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "logprobs": LISTED_TOKENS,
            "return_tokens_as_token_ids": True,
            "stream": True,
            "cache_salt": salt,
            "vllm_xargs": {canary.KEY: canary.DENSE if dense else canary.SPARSE},
        }
        path, began, tokens = "/v1/completions", time.perf_counter(), []
        with self._understanding(path), self._open(path, body) as response:
            events = [(line, 1e3 * (time.perf_counter() - began)) for line in response]
            for line, ms in events:
                event = json.loads(line[5:]) if line.startswith(b"data: {") else {}
                if "error" in event:
                    raise ThresherError(f"{self.url + path} failed: {_complaint(line[5:])}")
                for own in filter(None, (c["logprobs"] for c in event.get("choices", ()))):
                    for name, listed in zip(own["tokens"], own["top_logprobs"], strict=True):
                        log_probs = {_token_id(other): float(p) for other, p in listed.items()}
                        tokens.append(Token(_token_id(name), log_probs, ms))
        if not tokens or not any(line.startswith(b"data: [DONE]") for line, _ in events):
            raise ThresherError(f"{self.url + path} broke off its answer")
        return tokens

    def tiles(self) -> dict[Phase, tuple[int, int]]:
        with self._understanding("/metrics"), self._open("/metrics") as response:
            page = response.read().decode()
        if metrics.SEEN not in page:
            raise ThresherError(
                f"{self.url} skips no tiles with Thresher; start it with THRESHER=FILE set"
            )

        def total(name: str, phase: Phase) -> int:
            return sum(map(int, re.findall(rf'^{name}{{.*phase="{phase}".*}} (\d+)', page, re.M)))

        return {p: (total(metrics.SEEN, p), total(metrics.SKIPPED, p)) for p in Phase}
