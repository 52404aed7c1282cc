"""How much of a vision tower's work vLLM's multimodal flags leave in its profiling run."""

from typing import Any, NamedTuple

from thresher.models.fields import Fields
from thresher.models.vision import Tower
from thresher.planner.settings import EngineSettings
from thresher.validation import named

_DEFAULT_COUNT = 999


class Images(NamedTuple):
    per_request: int  # with none, the tower is not loaded
    tokens: int  # of the largest


def _limit(limits: Fields, kind: str) -> Fields:
    """A limit is a count, or an object with a count and the largest width and height."""
    limit = limits.read(kind, int | dict[str, Any])
    return Fields(limit if isinstance(limit, dict) else {"count": limit})


def _count(limit: Fields) -> int:
    return _DEFAULT_COUNT if limit.get("count") is None else limit.size("count", low=0)


def images(tower: Tower | None, settings: EngineSettings) -> Images:
    """A tower whose images keep their size takes videos too, and they count as images here."""
    if tower is None or settings.language_model_only:
        return Images(0, 0)
    with named("--limit-mm-per-prompt"):
        limits = Fields(settings.limit_mm_per_prompt or {})
        image, video = _limit(limits, "image"), _limit(limits, "video")
        if not tower.token_pixels:
            return Images(_count(image), tower.image_tokens)
        most, videos = max(_count(image), _count(video)), _count(video)
        pixels = 0 if videos else image.optional("width") * image.optional("height")
    with named("--mm-processor-kwargs"):
        bounds = pixels, Fields(settings.mm_processor_kwargs or {}).optional("max_pixels")
    tokens = (max(bound // tower.token_pixels, 1) for bound in bounds if bound)
    return Images(most, min([tower.image_tokens, *tokens]))
