"""What a model's position settings imply: its longest context, and the size of its tables."""

from dataclasses import dataclass

from thresher.models.fields import Fields
from thresher.validation import number


@dataclass(frozen=True)
class Rope:
    kind: str
    positions: int  # max_position_embeddings
    trained: int  # the length that was stretched
    factor: float
    rotated_share: float
    multimodal: bool

    @property
    def stretched(self) -> int:
        """The length that the scaling reaches."""
        if self.kind in ("default", "llama3", "longrope"):
            return self.positions
        return int((self.trained if self.kind == "yarn" else self.positions) * self.factor)

    @property
    def rows(self) -> int:
        """Of vLLM's table of sines and cosines."""
        both = self.trained * (self.kind == "longrope")
        return (self.stretched + both) * (4 if self.multimodal else 1)


def read_rope(fields: Fields) -> Rope:
    """Of the layers with full attention, where the kinds of layer differ."""
    settings = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    settings = Fields({**fields.values, **settings.get("full_attention", settings)})
    kind = settings.get("rope_type") or settings.get("type") or "default"
    positions = fields.size("max_position_embeddings")
    share = settings.get("partial_rotary_factor") or settings.get("rotary_pct") or 1
    return Rope(
        {"su": "longrope", "mrope": "default"}.get(kind, kind),
        positions,
        settings.optional("original_max_position_embeddings", positions),
        number(settings.get("factor") or 1, "the RoPE factor", high=1 << 16),
        number(share, "partial_rotary_factor", high=1),
        bool(settings.get("mrope_section")),
    )
