"""Chooses the lengths to calibrate, and the samples to tune and to verify on."""

from dataclasses import dataclass
from itertools import pairwise

from thresher.calibration.samples import Sample, for_counting, lay_out
from thresher.calibration.texts import Prompt, Split, Tokenizer, builtin_texts, cut
from thresher.errors import ThresherError
from thresher.policy.rule import BLOCK_ROWS

MIN_LENGTH = 512
"""Under this, the tiles that are always kept leave too little to skip."""

QUESTIONS = 8
SCORED = 512


@dataclass(frozen=True)
class Corpus:
    lengths: list[int]
    tuning: list[Sample]
    held_out: list[Sample]


def lengths_up_to(top: int) -> list[int]:
    """`top` and the powers of two under it, down to 4096 or, for a short `top`, a quarter of it."""
    floor = max(1024, min(4096, top // 4))
    return [2**power for power in range(24) if floor <= 2**power <= top / 1.5] + [top]


def encode_prompts(prompts: list[Prompt], tokenizer: Tokenizer, needed: int) -> list[list[int]]:
    """Raises unless the prompts hold `needed` texts of MIN_LENGTH tokens."""
    encoded = [tokenizer.encode_prompt(prompt) for prompt in prompts]
    if sum(len(tokens) // MIN_LENGTH for tokens in encoded) < needed:
        wanted = "one" if needed == 1 else "two, one to tune on and one to verify,"
        raise ThresherError(
            f"the prompts are too short to skip anything: the longest has "
            f"{max(map(len, encoded))} tokens, and {wanted} must have {MIN_LENGTH}"
        )
    return encoded


def build_corpus(
    tokenizer: Tokenizer,
    prompts: list[Prompt] | None,
    max_len: int,
    decode_tokens: int,
    texts: int,
    shifts: int = 0,
) -> Corpus:
    """Up to `texts` samples on each side. The longest length is one that both sides reach.

    Decode's sparsity varies by several points from place to place in a text. `shifts` adds so many
    copies of each built-in text, each starting further on, only to count tiles at more places.
    """
    if prompts is None:
        lengths = lengths_up_to(max_len)
        sides = [
            builtin_texts(tokenizer, s, max_len, texts) for s in (Split.TUNING, Split.HELD_OUT)
        ]
    else:
        encoded = encode_prompts(prompts, tokenizer, needed=2)
        longest, second = [*sorted(map(len, encoded), reverse=True), 0][:2]
        reach = max(second, longest // 2)
        lengths = lengths_up_to(min(max_len, reach // BLOCK_ROWS * BLOCK_ROWS))
        pieces = cut(encoded, lengths[-1], lengths[0])[: 2 * texts]
        sides = [pieces[::2], pieces[1::2]]
    tuning, held_out = (
        [
            lay_out(
                text,
                lengths,
                tokenizer,
                decode_tokens=decode_tokens,
                scored=SCORED,
                questions=QUESTIONS,
                seed=2 * number + side,
            )
            for number, text in enumerate(sides[side])
        ]
        for side in (0, 1)
    )
    skip = len(tokenizer.prefix)
    for samples, side in zip((tuning, held_out), sides, strict=True) if prompts is None else ():
        for text, following in pairwise(side):
            for shift in range(1, shifts + 1):
                start = skip + shift * max_len // (shifts + 1)
                shifted = text[:skip] + text[start:] + following[skip:start]
                samples.append(for_counting(shifted, lengths, decode_tokens))
    return Corpus(lengths, tuning, held_out)
