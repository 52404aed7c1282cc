"""A model's tokenizer, as calibration uses it."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from transformers import AutoTokenizer

from thresher.calibration.prompts.prompt import Conversation, Message, Prompt, TokenIds
from thresher.calibration.texts import Chat
from thresher.errors import ThresherError, first_line

MARK = "\ue000"
"""Stands for a message, to find what a template puts around it. Unicode gives it no meaning."""

OWN_ARGUMENTS = "chat_template", "conversation", "tokenize", "return_assistant_tokens_mask"
"""A request's options for the template cannot set these."""


def _texts(content: str | list[dict[str, str]]) -> list[str]:
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def _without_developer(messages: list[Message]) -> list[Message]:
    """For a template that lacks the role, vLLM gathers its messages in one of the system."""
    own = [message for message in messages if message["role"] in ("system", "developer")]
    if own == messages[:1]:
        return [own[0] | {"role": "system"}, *messages[1:]]
    content = "\n\n".join(filter(None, ("\n".join(_texts(m["content"])) for m in own)))
    return [{"role": "system", "content": content}, *(m for m in messages if m not in own)]


class HubTokenizer:
    def __init__(
        self,
        model: str,
        trust_remote_code: bool = False,
        *,
        revision: str | None = None,
        chat_template: str | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`chat_template` replaces the model's. A request's own options go over the others."""
        self._options = dict(template_options or {})
        try:
            self.inner: Any = AutoTokenizer.from_pretrained(
                model, trust_remote_code=trust_remote_code, revision=revision
            )
        except (OSError, TypeError, ValueError) as error:
            raise ThresherError(
                f"cannot load the tokenizer of {model}: {first_line(error)}"
            ) from None
        if not self.encode("a word"):
            raise ThresherError(f"{model} has no tokenizer files")
        if chat_template is not None:
            self.inner.chat_template = chat_template

    @cached_property
    def prefix(self) -> list[int]:
        opened = self.inner("a").input_ids
        return opened[: opened.index(self.encode("a")[0])]

    def encode(self, text: str) -> list[int]:
        return self.inner(text, add_special_tokens=False, verbose=False).input_ids

    @cached_property
    def vocabulary_size(self) -> int:
        return len(self.inner)

    def _apply(self, messages: list[Message], options: dict[str, Any]) -> str:
        try:
            return self.inner.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise ThresherError(f"cannot apply the chat template: {first_line(error)}") from None

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template reads content as a list of parts. Others print or drop a list."""
        parts = [{"type": "text", "text": MARK}]
        try:
            text = self._apply([{"role": "user", "content": parts}], {})
        except ThresherError:
            return False
        return MARK in text and f'"{MARK}"' not in text

    def render(self, messages: list[Message]) -> str:
        given = self._options | (messages.options if isinstance(messages, Conversation) else {})
        options = {"add_generation_prompt": not given.get("continue_final_message")}
        options |= {key: value for key, value in given.items() if key not in OWN_ARGUMENTS}

        def content(message: Message) -> str | list[dict[str, str]]:
            texts = _texts(message["content"])
            if not self._takes_parts or message["role"] == "tool":
                return "\n".join(filter(None, texts))
            return [{"type": "text", "text": t} for t in texts if t or "tool_calls" not in message]

        messages = [message | {"content": content(message)} for message in messages]
        known = re.search("[\"']developer[\"']", str(self.inner.chat_template))
        if not known and any(message["role"] == "developer" for message in messages):
            messages = _without_developer(messages)
        return self._apply(messages, options)

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, TokenIds):
            if max(prompt) >= self.vocabulary_size:
                raise ThresherError(
                    f"the token id {max(prompt)} is not one of this model's {self.vocabulary_size}"
                )
            return list(prompt)
        if isinstance(prompt, str):
            return self.prefix + self.encode(prompt)
        return self.encode(self.render(prompt))

    def _around(self, *roles: str) -> list[str]:
        messages = [{"role": role, "content": MARK} for role in roles]
        return self.render(Conversation(messages, {"enable_thinking": False})).split(MARK)

    @cached_property
    def chat(self) -> Chat:
        stops = {self.inner.eos_token_id} - {None}
        pieces = self._around("user", "assistant", "user") if self.inner.chat_template else []
        if len(pieces) != 4:
            return Chat(self.prefix, self.encode("\nAnswer:"), self.encode("\n\n"), sorted(stops))
        opening, to_answer = map(self.encode, self._around("user"))
        to_user = self.encode(pieces[2]) or self.encode("\n\n")
        # A turn may end with another special token than a text does.
        stops |= set(to_user[:1]).intersection(self.inner.added_tokens_decoder)
        return Chat(opening, to_answer, to_user, sorted(stops))

    def decode(self, tokens: list[int]) -> str:
        return self.inner.decode(tokens, skip_special_tokens=True)
