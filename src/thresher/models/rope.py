"""What a model's position settings imply: its longest context, and the size of its tables."""

from dataclasses import dataclass

from thresher.models.fields import Fields
from thresher.validation import number

_POSITIONS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_sequence_length", "max_seq_length", "seq_len"),
)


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


def has_positions(fields: Fields) -> bool:
    return any(fields.get(name) is not None for name in _POSITIONS)


def read_rope(fields: Fields) -> Rope:
    """Of the layers with full attention, where the kinds of layer differ."""
    scaling = fields.part("rope_scaling", "rope_parameters")
    settings = Fields(
        {**fields.values, **(scaling.part("full_attention", "compress").values or scaling.values)}
    )
    kind = settings.word("rope_type", "type") or "default"
    positions = fields.size(*_POSITIONS)
    share = settings.get("partial_rotary_factor") or settings.get("rotary_pct") or 1
    return Rope(
        {"su": "longrope", "mrope": "default"}.get(kind, kind),
        positions,
        settings.optional("original_max_position_embeddings", positions),
        number(settings.get("factor") or 1, "the RoPE factor", high=1 << 16),
        number(share, "partial_rotary_factor", high=1),
        bool(settings.get("mrope_section")),
    )
