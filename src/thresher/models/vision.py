"""Vision towers, as far as memory goes: a transformer over patches, then a projector."""

from collections.abc import Callable
from dataclasses import dataclass

from thresher.models.fields import MAX_LAYERS, Fields
from thresher.models.sublayers import Mlp

QWEN_IMAGE_TOKENS = 16384
"""The largest image that Qwen's published preprocessors let through."""

_GEMMA_TOWER = {
    "num_hidden_layers": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "image_size": 896,
    "patch_size": 14,
}
_LLAMA_TOWER = {
    "num_hidden_layers": 34,
    "hidden_size": 1408,
    "intermediate_size": 5632,
    "image_size": 336,
    "patch_size": 14,
    "projector_input_dim": 4096,
    "projector_output_dim": 4096,
}
"""Every published size of these models has the same tower. A shortened config may leave it out."""


@dataclass(frozen=True)
class Tower:
    depth: int
    hidden: int
    mlp: Mlp
    patch_values: int
    patches_per_token: int
    image_tokens: int  # of the largest image
    projector_parameters: int  # with the position embeddings
    token_pixels: int = 0  # if images keep their size, and so take a varying number of tokens

    @property
    def parameters(self) -> int:
        layer = 4 * self.hidden + self.mlp.up_width + self.mlp.width
        return self.hidden * (self.patch_values + self.depth * layer) + self.projector_parameters


Reader = Callable[[Fields, int], Tower]
"""From the `vision_config` and the language model's hidden size."""


def _body(fields: Fields, gated: bool, frames: int = 1) -> tuple[int, int, Mlp, int]:
    return (
        fields.size("num_hidden_layers", "depth", high=MAX_LAYERS),
        fields.size("hidden_size"),
        Mlp(fields.size("intermediate_size"), gated),
        3 * frames * fields.size("patch_size") ** 2,
    )


def _patches(fields: Fields) -> int:
    return (fields.size("image_size") // fields.size("patch_size")) ** 2


def siglip(fields: Fields, text_hidden: int) -> Tower:
    sizes = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072}
    fields = Fields(
        {**sizes, "image_size": 224, "patch_size": 16, **(fields.values or _GEMMA_TOWER)}
    )
    projector = (_patches(fields) + text_hidden) * fields.size("hidden_size")
    return Tower(*_body(fields, False), max(_patches(fields) // 256, 1), 256, projector)


def pixtral(fields: Fields, text_hidden: int) -> Tower:
    hidden = fields.size("hidden_size")
    projector = 4 * hidden**2 + (hidden + text_hidden) * text_hidden
    return Tower(*_body(fields, True), 4, max(_patches(fields) // 4, 1), projector)


def llama4(fields: Fields, text_hidden: int) -> Tower:
    fields = Fields(fields.values or _LLAMA_TOWER)
    inner, outer = fields.size("projector_input_dim"), fields.size("projector_output_dim")
    projector = inner * (fields.size("intermediate_size") + outer) + outer * text_hidden
    return Tower(*_body(fields, False), 4, max(_patches(fields) // 4, 1), projector)


def qwen2(fields: Fields, text_hidden: int, gated: bool = True) -> Tower:
    hidden, merged = fields.size("hidden_size"), fields.optional("spatial_merge_size", 2) ** 2
    mergers = 1 + len(fields.read("deepstack_visual_indexes", list[int]) or ())
    projector = mergers * merged * hidden * (merged * hidden + text_hidden)
    projector += fields.optional("num_position_embeddings") * hidden
    pixels = merged * fields.size("patch_size") ** 2
    return Tower(*_body(fields, gated, frames=2), merged, QWEN_IMAGE_TOKENS, projector, pixels)


def qwen3(fields: Fields, text_hidden: int) -> Tower:
    return qwen2(fields, text_hidden, gated=False)


def any_tower(fields: Fields, text_hidden: int) -> Tower | None:
    """From the usual fields, if it has them. Its largest image is taken to have 4,096 tokens."""
    values = {name.removeprefix("vt_"): value for name, value in fields.values.items()}
    fields = Fields({"patch_size": 14, **values})
    needed = values.get("num_hidden_layers", values.get("depth")), values.get("hidden_size")
    if not all(needed) or not values.get("intermediate_size"):
        return None
    merged = 4 * fields.size("hidden_size")
    return Tower(*_body(fields, False), 4, 4096, merged * (merged + text_hidden))
