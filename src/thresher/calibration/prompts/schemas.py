"""Finds the prompt in a record of a request log or of a well-known data set."""

from typing import Any

from thresher.calibration.prompts.chats import conversation, from_responses, lowered, unpacked
from thresher.calibration.prompts.prompt import Prompt, TokenIds
from thresher.calibration.prompts.rows import NoPromptField
from thresher.errors import ThresherError

WRAPPERS = "body", "request"
CHATS = "messages", "conversations", "conversation"
TOKENS = "prompt_token_ids", "input_ids", "token_ids"
FIELDS = "prompt", "text", "context", "instruction", "turns", "input", *CHATS, *TOKENS, *WRAPPERS


def _prompts(value: Any, record: dict[str, Any], name: str) -> list[Prompt]:
    """By the value's type. A completion request may hold a batch."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, list):
        if all(type(item) is int and item >= 0 for item in value):
            return [TokenIds(value)]
        if name in CHATS or any(isinstance(item, dict) for item in value):
            return [conversation(value, record)]
        if all(isinstance(item, str | list) for item in value):
            return [prompt for item in value for prompt in _prompts(item, record, name)]
    raise ThresherError(f'"{name}" must be text, messages or token ids; got {value!r:.40}')


def _joined(record: dict[str, Any], *names: str) -> list[Prompt]:
    texts = (record[name] for name in names if isinstance(record.get(name), str))
    return ["\n\n".join(text for text in texts if text.strip())]


def _named(record: dict[str, Any], field: str) -> list[Prompt]:
    """Dots in `field` lead into nested objects, unless a key has them."""
    name = field.strip().lower()
    outer, _, inner = name.partition(".")
    if name in record:
        value = unpacked(record[name], name) if name in (*CHATS, *TOKENS) else record[name]
        return prompts_in(value) if isinstance(value, dict) else _prompts(value, record, name)
    if inner and isinstance(nested := unpacked(record.get(outer), outer), dict):
        return _named(lowered(nested), inner)
    raise NoPromptField(f"it has no field {field!r}, only {', '.join(record) or 'none'}")


def prompts_in(value: Any, field: str | None = None) -> list[Prompt]:
    """Blank ones too. `field` names the one to read, in place of those that are known."""
    if isinstance(value, str | list) and not field:
        return _prompts(value, {}, "the record")
    if not isinstance(value, dict):
        raise NoPromptField(f"expected a JSON object; got {value!r:.40}")
    if field:
        blank = any(key.strip().lower() == field.lower() and v is None for key, v in value.items())
        return [] if blank else _named(lowered(value), field)
    record = lowered(value)
    filled = [name for name in FIELDS if record.get(name) not in (None, [], {})]
    filled = [name for name in filled if not isinstance(record[name], str) or record[name].strip()]
    for name in (name for name in (*CHATS, *TOKENS) if name in filled):
        if items := unpacked(record[name], name):
            return _prompts(items, record, name)
    if isinstance(record.get("context"), str) and "context" in filled:  # LongBench
        asked = ("prompt", "text", "instruction", "input", "question")
        return _joined(record, "context", *[name for name in asked if record.get(name)][:1])
    for name in (name for name in ("prompt", "text") if name in filled):
        return _prompts(record[name], record, name)
    if "instruction" in filled:  # Alpaca
        return _joined(record, "instruction", "input")
    if "turns" in filled:  # MT-Bench. Later turns would need the model's answers.
        turns = unpacked(record["turns"], "turns")
        return [conversation([{"role": "user", "content": turns[0]}], record)]
    if "input" in filled:
        given = record["input"]
        if isinstance(given, list) and isinstance(given[0], dict):
            return [conversation(from_responses(given), record)]
        if isinstance(given, str) and (
            "model" in record or isinstance(record.get("instructions"), str)
        ):
            return [conversation([{"role": "user", "content": given}], record)]
        if isinstance(given, str):  # RULER
            return [given + record.get("answer_prefix", "")]
        return prompts_in(given)
    for name in (name for name in WRAPPERS if name in filled):
        if isinstance(record[name], dict) or str(record[name]).lstrip().startswith("{"):
            return prompts_in(unpacked(record[name], name))
    if not filled and any(key.strip().lower() in FIELDS for key in value):
        return []
    raise NoPromptField(
        f'expected "prompt", "text", "messages" or another known field, but it has '
        f"{', '.join(record) or 'none'}; name the one to read with --prompt-field"
    )
