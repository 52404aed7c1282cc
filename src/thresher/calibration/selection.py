"""Tokenizes as many of a user's prompts as are needed, and cuts them into texts that differ."""

import heapq
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from thresher.calibration.prompts.prompt import Prompt, TokenIds
from thresher.calibration.prompts.reading import Entry, Prompts
from thresher.calibration.repeats import Seen
from thresher.calibration.texts import Encoder, Text, Tokenizer
from thresher.errors import ThresherError
from thresher.policy.provenance import TextHashes
from thresher.validation import named

MIN_LENGTH = 512
"""Under this, the tiles that are always kept leave too little to skip."""

MIN_FRESH = 64
"""A text with fewer tokens of its own is a repeat."""

CHARACTERS_PER_TOKEN = 8
"""More than tokenizers get from most text, so that this many times a length fill it."""

MIN_PART, MIN_WORK, MIN_COST = 1 << 18, 1 << 24, 1 << 12
"""In characters: a long prompt is tokenized in parts, the search for texts that differ gives up
after some work, and a short prompt counts as some of that."""

TRIES_PER_PROMPT = 64
"""A server is asked to tokenize at most so many entries for each prompt that is wanted."""


@dataclass(frozen=True)
class Encoded:
    """A prompt, or a part of a long one."""

    tokens: list[int]
    kind: str
    is_chat: bool
    awaits_answer: bool
    shared: int = 0  # how many of its first tokens were seen in other prompts


@dataclass(frozen=True)
class Selection:
    """`distinct` are those that are long enough and no repeats, longest first."""

    prompts: Prompts
    prompt_tokens: list[int]  # of each prompt that was tokenized, in the order they were read
    distinct: list[Encoded]
    earlier: TextHashes | None

    def check_long(self, needed: int) -> None:
        """Raises unless the prompts hold `needed` texts of MIN_LENGTH tokens."""
        if sum(tokens // MIN_LENGTH for tokens in self.prompt_tokens) >= needed:
            return
        wanted = "one" if needed == 1 else "two, one to tune on and one to verify,"
        hint = "; each line is a prompt, so put whole documents in a folder and pass that"
        raise ThresherError(
            f"the prompts are too short to skip anything: the longest has "
            f"{max(self.prompt_tokens)} tokens, and {wanted} must have {MIN_LENGTH}"
            + hint
            * self.prompts.by_line
        )

    def pieces(self, length: int, shortest: int, most: int, room: int = 1) -> list[Text]:
        """Up to `most` texts of `shortest` to `length` tokens, with their `fresh` positions marked.

        The longest come first; among equals, kinds take turns and prompts' starts lead.
        The last `room` tokens of a full text are not for the prompt.
        """
        order, turns = [], Counter[tuple[str, int]]()
        for number, prompt in enumerate(self.distinct):
            size, ends_well = len(prompt.tokens), _is_shortened(prompt, length, room)
            for start in range(0, size, length):
                own = length if ends_well and not start else min(length, size - start)
                turns[prompt.kind, start] += 1
                order += [(-own, start, turns[prompt.kind, start], number)] * (own >= shortest)
        seen, texts = Seen(self.earlier), list[Text]()
        for _, start, _, number in sorted(order):
            text = marked(_piece(self.distinct[number], start, length, room), seen)
            if text.fresh is not None and text.fresh[len(text.tokens) // 2 :].sum() >= MIN_FRESH:
                seen.add(text.tokens)
                texts.append(text)
            if len(texts) == most:
                break
        return texts


def marked(text: Text, seen: Seen) -> Text:
    fresh = seen.fresh(text.tokens)
    fresh[text.end or len(fresh) :] = False
    return replace(text, fresh=fresh)


def _is_shortened(prompt: Encoded, length: int, room: int) -> bool:
    """Whether its end matters: the model answers it, or little else is its own."""
    matters = (prompt.awaits_answer and room > 1) or prompt.shared > (length - room) // 2
    return matters and len(prompt.tokens) >= length - room


def _piece(prompt: Encoded, start: int, length: int, room: int) -> Text:
    tokens, is_chat = prompt.tokens, prompt.is_chat and not start
    if start or not _is_shortened(prompt, length, room):
        return Text(tokens[start : start + length], prompt.kind, is_chat)
    # Tokens are left out of the middle, so that the prompt ends where the room begins.
    tail, end = min(len(tokens) - prompt.shared, length // 4), length - room
    whole = tokens[: end - tail] + tokens[-tail:] + tokens[:room]
    return Text(whole, prompt.kind, is_chat, end=end, awaits_answer=prompt.awaits_answer)


def _size(prompt: Prompt) -> int:
    """In characters, roughly."""
    if isinstance(prompt, str | TokenIds):
        return len(prompt) * (1 if isinstance(prompt, str) else CHARACTERS_PER_TOKEN)
    return sum(len(str(message["content"])) for message in prompt)


def _first_part(
    entry: Entry, rest: str | TokenIds | None, size: int, tokenizer: Tokenizer
) -> tuple[Encoded, str | TokenIds]:
    """Of `rest`, or of the whole prompt; and what is left."""
    prompt = entry.prompt if rest is None else rest
    is_chat = isinstance(prompt, list)
    awaits = isinstance(prompt, list) and prompt[-1]["role"] != "assistant"
    whole = tokenizer.render(prompt) if isinstance(prompt, list) else prompt
    if isinstance(whole, TokenIds):
        size //= CHARACTERS_PER_TOKEN
        tokens = tokenizer.encode_prompt(TokenIds(whole[:size]))
        return Encoded(tokens, entry.kind, False, False), TokenIds(whole[size:])
    tokens = (tokenizer.encode if is_chat else tokenizer.encode_prompt)(whole[:size])
    return Encoded(tokens, entry.kind, is_chat, awaits and len(whole) <= size), whole[size:]


def _unless_repeat(prompt: Encoded, seen: Seen) -> Encoded | None:
    if len(prompt.tokens) < MIN_LENGTH or (fresh := seen.fresh(prompt.tokens)).sum() < MIN_FRESH:
        return None
    seen.add(prompt.tokens)
    return replace(prompt, shared=int(fresh.argmax()))


def _queue(entries: Sequence[Entry], enough: int) -> list[tuple[int, ...]]:
    """Each kind's best entry leads, and then the longest. Lots are drawn among the long enough."""
    keys = [
        (-min(_size(entry.prompt), enough), zlib.crc32(str(number).encode()), number)
        for number, entry in enumerate(entries)
    ]
    queue, kinds = list[tuple[int, ...]](), set()
    for size, lot, number in sorted(keys):
        queue.append((entries[number].kind in kinds, size, 0, lot, number))
        kinds.add(entries[number].kind)
    return sorted(queue)


def select(
    prompts: Prompts,
    tokenizer: Tokenizer,
    max_len: int,
    wanted: int,
    earlier: TextHashes | None = None,
) -> Selection:
    """Tokenizes until `wanted` prompts repeat neither each other nor the `earlier` texts."""
    enough = max_len * CHARACTERS_PER_TOKEN
    part, work = max(enough, MIN_PART), max(wanted * enough, MIN_WORK)
    queue, seen, kept = _queue(prompts.entries, enough), Seen(earlier), list[Encoded]()
    rests, lengths = dict[int, str | TokenIds](), Counter[int]()
    while queue and len(kept) < wanted and work > 0:
        _, _, turn, lot, number = heapq.heappop(queue)
        entry = prompts.entries[number]
        with named(entry.where):
            encoded, rest = _first_part(entry, rests.pop(number, None), part, tokenizer)
        lengths[number] += len(encoded.tokens)
        work -= max(len(encoded.tokens) * CHARACTERS_PER_TOKEN // 2, MIN_COST)
        kept += filter(None, [_unless_repeat(encoded, seen)])
        if rest:
            rests[number] = rest
            heapq.heappush(queue, (True, -min(_size(rest), enough), turn + 1, lot, number))
    # A conversation's earlier request may have come before its later one, which holds it whole.
    seen, kept = Seen(earlier), sorted(kept, key=lambda prompt: -len(prompt.tokens))
    distinct = list(filter(None, (_unless_repeat(prompt, seen) for prompt in kept)))
    return Selection(prompts, [lengths[n] for n in sorted(lengths)], distinct, earlier)


def whole_prompts(
    prompts: Prompts,
    encoder: Encoder,
    max_len: int,
    wanted: int,
    earlier: TextHashes | None = None,
) -> list[list[int]]:
    """Up to `wanted` of the longest that repeat nothing, each `shortened` to `max_len`."""
    enough, seen, kept = max_len * CHARACTERS_PER_TOKEN, Seen(earlier), list[list[int]]()
    for *_, number in _queue(prompts.entries, enough)[: TRIES_PER_PROMPT * wanted]:
        prompt, where, _ = prompts.entries[number]
        with named(where):
            tokens = encoder.encode_prompt(prompt[:enough] if isinstance(prompt, str) else prompt)
        if _unless_repeat(Encoded(tokens := shortened(tokens, max_len), "", False, False), seen):
            kept.append(tokens)
        if len(kept) == wanted:
            break
    return kept


def shortened(tokens: list[int], length: int) -> list[int]:
    """Without their middle, since a prompt's end says what the model is to do."""
    tail = length // 4
    return tokens if len(tokens) <= length else tokens[: length - tail] + tokens[-tail:]
