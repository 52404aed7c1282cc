"""The operator's switch: `POST /thresher` makes all new requests dense, or sparse again."""

import json
import os
from secrets import compare_digest
from typing import Any

from thresher.errors import ThresherError
from thresher.integrations.vllm import canary, compat

PATH, FIELD = "/thresher", "attention"


async def states(engine_client: Any, all_dense: bool | None = None) -> dict[int, bool]:
    """The engines hold the switch, so all front ends of a server agree."""
    return await compat.call_engines(engine_client, "thresher_switch", all_dense)


def _authorized(request: Any) -> bool:
    """vLLM's API key guards only its own paths, and this one lies outside them."""
    keys = [key for key in request.app.state.args.api_key or [os.getenv("VLLM_API_KEY")] if key]
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    matches = (compare_digest(given.encode(), key.encode()) for key in keys)
    return not keys or (scheme.lower() == "bearer" and any(matches))


def _wanted(body: bytes) -> bool:
    try:
        mode = json.loads(body)[FIELD]
    except (ValueError, LookupError, TypeError):
        raise ThresherError(f'the body must be JSON such as {{"{FIELD}": "dense"}}') from None
    return canary.is_dense(mode, FIELD)


async def _answer(request: Any) -> tuple[dict[str, str], int]:
    if not _authorized(request):
        return {"error": "Unauthorized"}, 401
    if request.method not in ("GET", "POST"):
        return {"error": f"{PATH} takes GET and POST"}, 405
    try:
        wanted = _wanted(await request.body()) if request.method == "POST" else None
    except ThresherError as error:
        return {"error": str(error)}, 400
    engines = await states(request.app.state.engine_client, wanted)
    return {FIELD: canary.DENSE if all(engines.values()) else canary.SPARSE}, 200


async def serve(scope: dict[str, Any], receive: Any, send: Any) -> None:
    from starlette.requests import Request
    from starlette.responses import JSONResponse

    await JSONResponse(*await _answer(Request(scope, receive)))(scope, receive, send)
