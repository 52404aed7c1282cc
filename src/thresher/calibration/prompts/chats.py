"""Brings the chats of requests and data sets into the form of OpenAI's chat completions."""

import json
from typing import Any

from thresher.calibration.prompts.prompt import Conversation, Message
from thresher.errors import ThresherError

SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
ROLES = "system", "developer", "user", "assistant", "tool", "function", "ipython"
TEXT_PARTS = "text", "input_text", "output_text", "refusal", "thinking"
TEMPLATE_FIELDS = "add_generation_prompt", "continue_final_message", "documents", "reasoning_effort"


class NotTextOnly(ThresherError):
    """A request with an image or a sound, whose tokens depend on more than its text."""


def lowered(record: dict[str, Any]) -> dict[str, Any]:
    """With keys in lower case, and without the nulls that a table's columns leave."""
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def unpacked(value: Any, name: str) -> Any:
    """Tables and logs often hold a list or an object as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value.strip() else value
    except (ValueError, RecursionError):
        raise ThresherError(f'"{name}" is a string, but not one of JSON') from None


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    part = lowered(part)
    kind = part.get("type", "text").strip().lower()
    if kind not in TEXT_PARTS:
        raise NotTextOnly(f"it has a part of type {kind}")
    text = part.get(kind, part.get("text"))
    if not isinstance(text, str):
        raise ThresherError(f'a part of type {kind} needs a string as "text"')
    return text


def _content(content: Any) -> str | list[dict[str, str]]:
    """Several parts stay apart, since the template decides what goes between them."""
    texts = list(map(_part_text, content if isinstance(content, list) else [content]))
    return "".join(texts) if len(texts) < 2 else [{"type": "text", "text": t} for t in texts]


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = lowered((call := lowered(call))["function"])
    arguments = unpacked(function.get("arguments"), "arguments") or {}
    function = {"arguments": arguments, "name": function["name"]}
    return {"id": call.get("id", ""), "function": function, "type": "function"}


def _message(given: Any) -> Message:
    fields = lowered(given) if isinstance(given, dict) else {}
    role = str(fields.get("role", fields.get("from", ""))).strip().lower()
    # A chat template may silently drop a message whose role it does not know.
    if (role := SHAREGPT_ROLES.get(role, role)) not in ROLES:
        raise ThresherError(
            f'expected "prompt" or "text" with a string, or messages whose "role" is one of '
            f"{', '.join(ROLES[:5])}; got {role or given!r:.40}"
        )
    content, calls = fields.get("content", fields.get("value")), fields.get("tool_calls")
    reasoning = fields.get("reasoning", fields.get("reasoning_content"))
    if content is None and not (
        role == "assistant" and (calls or reasoning or "refusal" in fields)
    ):
        raise ThresherError(f'a message of the {role} has no "content"')
    if not isinstance(content, str | list | None):
        raise ThresherError(f'"content" must be a string or a list of parts; got {content!r:.40}')
    message: Message = {"role": role, "content": _content(content or "")}
    if role == "assistant" and calls:
        message["tool_calls"] = list(map(_tool_call, calls))
    if role == "assistant" and reasoning is not None:
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    return message | {key: fields[key] for key in ("tool_call_id", "name") if key in fields}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """With the keys and the order that vLLM gives it, since templates print it whole."""
    given = lowered(tool.get("function", tool))
    function = {"name": given["name"]} | {
        key: given.get(key) for key in ("description", "parameters")
    }
    optional = {key: given[key] for key in ("strict", "defer_loading") if key in given}
    return {"type": "function", "function": function | optional}


def conversation(messages: list[Any], request: dict[str, Any]) -> Conversation:
    """`request` is the record that held `messages`, `lowered`."""
    options = dict(unpacked(request.get("chat_template_kwargs"), "chat_template_kwargs") or {})
    options |= {key: request[key] for key in TEMPLATE_FIELDS if request.get(key, "") != ""}
    if "reasoning_effort" in request:
        options.setdefault("enable_thinking", request["reasoning_effort"] != "none")
    if tools := unpacked(request.get("tools"), "tools"):
        # A server's own tools, such as a web search, have no name and are not in the prompt.
        named = [tool for tool in map(lowered, tools) if tool.keys() & {"function", "name"}]
        options["tools"] = list(map(_tool, named))
    system = request.get("system") or request.get("instructions")
    opening = [{"role": "system", "content": system}] if system else []
    return Conversation(map(_message, opening + messages), options)


def from_responses(items: list[Any]) -> list[Any]:
    """The messages of a Responses request's input. An answer's items become one message."""
    messages: list[Any] = []
    for item in items:
        kind = item.get("type") or "message"
        if kind == "function_call":
            function = {"name": item["name"], "arguments": item.get("arguments")}
            new = {"tool_calls": [{"id": item.get("call_id"), "function": function}]}
        elif kind == "reasoning":
            parts = item.get("content") or item.get("summary") or [{"text": ""}]
            new = {"reasoning": parts[0]["text"]}
        elif kind == "message" and item.get("role") == "assistant":
            new = {"content": item.get("content")}
        elif kind == "function_call_output":
            tool = {"role": "tool", "content": item["output"], "tool_call_id": item.get("call_id")}
            messages.append(tool)
            continue
        elif kind == "message":
            messages.append(item)
            continue
        else:
            raise NotTextOnly(f"it has an item of type {kind}")
        last = messages[-1] if messages and messages[-1].get("role") == "assistant" else None
        if last is not None and "tool_calls" in new:
            last["tool_calls"] = last.get("tool_calls", []) + new["tool_calls"]
        elif last is not None and last.keys().isdisjoint(new):
            last |= new
        else:
            messages.append({"role": "assistant"} | new)
    return messages
