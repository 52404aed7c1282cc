"""The forms that a prompt takes."""

from collections.abc import Iterable
from typing import Any

Message = dict[str, Any]


class Conversation(list[Message]):
    """Chat messages, with the tools and other `options` that their request gives the template."""

    def __init__(self, messages: Iterable[Message], options: dict[str, Any]) -> None:
        super().__init__(messages)
        self.options = options


class TokenIds(tuple[int, ...]):
    """A prompt that is tokenized already."""


Prompt = str | list[Message] | TokenIds
