"""Adds the workers' counts to the server's /metrics page."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from thresher.integrations.vllm.options import Options
from thresher.policy.rule import Phase

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]

COUNTERS = {
    "thresher_tiles_seen_total": "Causal attention tiles of the requests that Thresher took.",
    "thresher_tiles_skipped_total": "Attention tiles that Thresher skipped.",
}
DSA_COUNTER, DSA_OPERATIONS = "thresher_dsa_tokens_total", ("indexer", "attention")


def exposition(ranks: Sequence[dict[str, list[int]]]) -> str:
    """Prometheus' text format, from each rank's `Worker.counts`."""
    lines = []
    for column, (name, meaning) in enumerate(COUNTERS.items()):
        lines += [f"# HELP {name} {meaning}", f"# TYPE {name} counter"]
        for phase in Phase:
            lines.append(f'{name}{{phase="{phase}"}} {sum(rank[phase][column] for rank in ranks)}')
    return "\n".join(lines) + "\n"


def dsa_exposition(ranks: Sequence[dict[str, int]]) -> str:
    lines = [f"# HELP {DSA_COUNTER} Tokens that Thresher ran, summed over layers and ranks."]
    lines.append(f"# TYPE {DSA_COUNTER} counter")
    for name in DSA_OPERATIONS:
        lines.append(f'{DSA_COUNTER}{{operation="{name}"}} {sum(rank[name] for rank in ranks)}')
    return "\n".join(lines) + "\n"


class Middleware:
    """ASGI. Counts are fetched from the devices when the page is asked for, never per step."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._exposition = dsa_exposition if Options.current().dsa else exposition

    async def __call__(self, scope: Message, receive: Callable[..., Any], send: Send) -> None:
        async def ask(method: str) -> Any:
            return await scope["app"].state.engine_client.collective_rpc("thresher", args=(method,))

        if scope["type"] == "lifespan":
            await ask("reset")  # warm-up runs are no traffic
        if scope["type"] != "http" or not scope["path"].rstrip("/").endswith("/metrics"):
            return await self._app(scope, receive, send)
        extra = self._exposition(await ask("counts")).encode()

        async def append(message: Message) -> None:
            nonlocal extra
            if message["type"] == "http.response.start":
                extra = extra if message["status"] == 200 else b""
                message["headers"] = [
                    h for h in message["headers"] if h[0].lower() != b"content-length"
                ]
            elif not message.get("more_body"):
                message["body"] = message.get("body", b"") + extra
            await send(message)

        # Without these headers the page comes as plain, uncompressed text.
        headers = [header for header in scope["headers"] if not header[0].startswith(b"accept")]
        await self._app(scope | {"headers": headers}, receive, append)
