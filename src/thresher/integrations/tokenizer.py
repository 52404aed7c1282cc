"""A model's tokenizer, as calibration uses it."""

from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from thresher.calibration.texts import Prompt
from thresher.errors import ThresherError, first_line


class HubTokenizer:
    def __init__(self, model: str, trust_remote_code: bool = False) -> None:
        try:
            self.inner: Any = AutoTokenizer.from_pretrained(
                model, trust_remote_code=trust_remote_code
            )
        except (OSError, TypeError, ValueError) as error:
            raise ThresherError(
                f"cannot load the tokenizer of {model}: {first_line(error)}"
            ) from None
        if not self.encode("a word"):
            raise ThresherError(f"{model} has no tokenizer files")

    @cached_property
    def prefix(self) -> list[int]:
        opened = self.inner("a").input_ids
        return opened[: opened.index(self.encode("a")[0])]

    def encode(self, text: str) -> list[int]:
        return self.inner(text, add_special_tokens=False, verbose=False).input_ids

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self.prefix + self.encode(prompt)
        try:
            text = self.inner.apply_chat_template(
                prompt, tokenize=False, add_generation_prompt=prompt[-1]["role"] != "assistant"
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise ThresherError(f"cannot apply the chat template: {first_line(error)}") from None
        return self.encode(text)

    def decode(self, tokens: list[int]) -> str:
        return self.inner.decode(tokens, skip_special_tokens=True)
