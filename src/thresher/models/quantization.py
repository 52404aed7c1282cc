"""Which matrices a checkpoint quantizes, and how."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from thresher.errors import ThresherError
from thresher.integers import cdiv
from thresher.models.fields import Fields
from thresher.validation import count

WHOLE = 1 << 30
"""A group of scales that spans the matrix."""


@dataclass(frozen=True)
class Scheme:
    """Weights of `bits` bits, with a scale for each `group` of (outputs, inputs)."""

    name: str
    bits: int
    group: tuple[int, int] = (WHOLE, WHOLE)
    scale_bits: int = 32
    zero_points: bool = False

    def scales(self, outputs: int, inputs: int) -> int:
        return cdiv(outputs, self.group[0]) * cdiv(inputs, self.group[1])


FP8 = Scheme("FP8", 8)
MXFP4 = Scheme("MXFP4", 4, (1, 32), 8)
NVFP4 = Scheme("NVFP4", 4, (1, 16), 8)
MXFP8 = Scheme("MXFP8", 8, (1, 32), 8)
_MODELOPT = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": replace(FP8, group=(1, WHOLE)),
    "FP8_PB_WO": replace(FP8, group=(128, 128)),
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_ON_LOADING = {
    "fp8": ("layers", FP8),
    "fp8_per_tensor": ("layers", FP8),
    "fp8_per_block": ("layers", _MODELOPT["FP8_PB_WO"]),
    "fp8_per_channel": ("layers", _MODELOPT["FP8_PER_CHANNEL_PER_TOKEN"]),
    "mxfp8": ("layers", MXFP8),
    "bitsandbytes": ("layers", Scheme("NF4", 4, (1, 64))),
    "experts_int8": ("experts", Scheme("INT8", 8, (1, WHOLE))),
    "int8_per_channel_weight_only": ("experts", Scheme("INT8", 8, (1, WHOLE))),
    "nvfp4_per_token": ("experts", NVFP4),
}
"""The values of vLLM's `--quantization` that quantize a plain checkpoint, and what of it."""

_EXPERT_PARTS = {".w1": ".gate_proj", ".w2": ".down_proj", ".w3": ".up_proj"}
_ROOTS = ("model.language_model.", "language_model.model.", "model.", "backbone.", "")


class UnknownQuantization(ThresherError):
    def __init__(self, name: object) -> None:
        super().__init__(f"weights quantized by {name!r} can be sized only from their safetensors")


class Modules:
    """Modules named in full or in part, by a wildcard, or by a `re:` expression."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names, expressions = set(), []
        for pattern in patterns:
            if pattern.startswith("re:"):
                expressions.append(pattern[3:])
            elif "*" in pattern:
                expressions += map(fnmatch.translate, (pattern, f"{pattern}.*"))
            else:
                root = next(filter(pattern.startswith, _ROOTS))
                name = pattern.removeprefix(root).strip(".")
                self._names.add(re.sub(r"\.w[123]$", lambda old: _EXPERT_PARTS[old[0]], name))
        try:
            self._expressions = [re.compile(expression) for expression in expressions]
        except re.error as error:
            raise ThresherError(f"{error.pattern!r} is no regular expression: {error}") from None

    def __contains__(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[a:b]) for b in range(len(parts), 0, -1) for a in range(b))
        return not self._names.isdisjoint(runs) or any(
            expression.match(root + name) for expression in self._expressions for root in _ROOTS
        )


Rule = tuple[Modules, Scheme | None]
_EVERY_LAYER = ["layers"]


class Quantization:
    """The first rule that names a module decides its scheme. `kv_dtype` is the cache's default."""

    def __init__(self, rules: Iterable[Rule] = (), kv_dtype: str = "auto") -> None:
        self._rules, self.kv_dtype = list(rules), kv_dtype
        self._known: dict[str, Scheme | None] = {}

    @property
    def quantizes(self) -> bool:
        return bool(self._rules)

    @property
    def schemes(self) -> set[Scheme]:
        return {scheme for _, scheme in self._rules if scheme}

    @property
    def has_fp8(self) -> bool:
        return any(scheme.name == FP8.name for scheme in self.schemes)

    def scheme(self, name: str) -> Scheme | None:
        """`name` is such as `layers.3.mlp.up_proj` or `lm_head`."""
        if name not in self._known:
            self._known[name] = next((s for modules, s in self._rules if name in modules), None)
        return self._known[name]


class DraftQuantization(Quantization):
    """Of a model's own draft layers. Checkpoints list them as `mtp`, or after the other layers."""

    def __init__(self, target: Quantization, target_layers: int) -> None:
        super().__init__(target._rules, target.kv_dtype)
        self._first = target_layers

    def scheme(self, name: str) -> Scheme | None:
        if not name.startswith("layers."):
            return None
        _, index, rest = name.split(".", 2)
        following = super().scheme(f"layers.{self._first + int(index)}.{rest}")
        return following if super().scheme(f"mtp.{name}") else None


def _row_group(fields: Fields) -> tuple[int, int]:
    per_row = -1 in (fields.get("group_size"), fields.get("q_group_size"))
    return 1, WHOLE if per_row else fields.size("group_size", "q_group_size")


def _matrix_group(fields: Fields, name: str) -> tuple[int, int]:
    outputs, inputs = fields.require(name, tuple[float, float])
    return count(outputs, name), count(inputs, name)


def _fp8(fields: Fields) -> list[Rule]:
    name = "weight_block_size"
    scheme = replace(FP8, group=_matrix_group(fields, name)) if fields.get(name) else FP8
    return [(Modules(_EVERY_LAYER), scheme)]


def _mxfp4(_: Fields) -> list[Rule]:
    return [(Modules(["experts"]), MXFP4)]


def _awq(fields: Fields) -> list[Rule]:
    bits = fields.size("bits", "w_bit", high=8)
    return [(Modules(_EVERY_LAYER), Scheme("AWQ", bits, _row_group(fields), 16, zero_points=True))]


def _gptq(fields: Fields) -> list[Rule]:
    def scheme(fields: Fields) -> Scheme:
        return Scheme("GPTQ", fields.size("bits", high=8), _row_group(fields), 16)

    rules: list[Rule] = [
        (
            Modules(["re:" + re.sub("^[+-]:", "", pattern)]),
            None if pattern.startswith("-:") else scheme(Fields({**fields.values, **overrides})),
        )
        for pattern, overrides in (fields.read("dynamic", dict[str, dict[str, Any]]) or {}).items()
    ]
    listed = fields.read("modules_in_block_to_quantize", list[str | list[str]]) or ()
    names = [name for entry in listed for name in ([entry] if isinstance(entry, str) else entry)]
    names = [*names, "experts"] if names else _EVERY_LAYER
    return [*rules, (Modules(names + ["lm_head"] * fields.flag("lm_head")), scheme(fields))]


@dataclass
class _Layer:
    quant_algo: str


@dataclass
class _ConfigGroup:
    targets: list[str]
    weights: dict[str, Any] | None = None


def _modelopt(fields: Fields) -> list[Rule]:
    by_algorithm = defaultdict(list)
    for name, entry in (fields.read("quantized_layers", dict[str, _Layer]) or {}).items():
        by_algorithm[entry.quant_algo.upper()].append(name)
    algorithms = by_algorithm or {fields.require("quant_algo", str).upper(): _EVERY_LAYER}
    if unknown := algorithms.keys() - _MODELOPT.keys():
        raise UnknownQuantization(min(unknown))
    return [(Modules(names), _MODELOPT[algorithm]) for algorithm, names in algorithms.items()]


def _compressed_tensors(fields: Fields) -> list[Rule]:
    def scheme(weights: Fields) -> Scheme:
        bits, strategy = weights.size("num_bits", high=8), weights.get("strategy")
        group = _row_group(weights) if weights.get("group_size") else (1, WHOLE)
        if weights.get("type") != "float":
            return Scheme(f"INT{bits}", bits, group, 16, weights.get("symmetric") is False)
        if bits == 4:
            return NVFP4 if group == NVFP4.group else MXFP4
        if strategy == "block":
            group = _matrix_group(weights, "block_structure")
        return FP8 if strategy == "tensor" else replace(FP8, group=group)

    listed = fields.read("config_groups", dict[str, _ConfigGroup]) or {}
    return [
        (Modules(_EVERY_LAYER if "Linear" in one.targets else one.targets), scheme(Fields(weights)))
        # Names come before the class.
        for one in sorted(listed.values(), key=lambda one: "Linear" in one.targets)
        if (weights := one.weights)
    ]


_METHODS = {
    "auto-round": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def _kv_dtype(fields: Fields) -> str:
    """ModelOpt names the cache's scheme by a word, or describes it as compressed-tensors does."""
    scheme = fields.read("kv_cache_scheme", dict[str, Any] | str)
    if scheme and isinstance(scheme, dict):
        return "nvfp4" if Fields(scheme).size("num_bits") == 4 else "fp8"
    word = (scheme or fields.word("kv_cache_quant_algo")).lower()
    return word if word in ("fp8", "nvfp4") else "auto"


def read_quantization(
    document: Mapping[str, Any] | None, fp4_experts: bool = False
) -> Quantization:
    """From a `quantization_config`, or from the whole of ModelOpt's hf_quant_config.json.

    With `fp4_experts`, an FP8 config holds for all but the routed experts, as in DeepSeek V4.
    """
    if not document:
        return Quantization()
    fields = Fields(Fields(document).part("quantization").values or document)
    if fp4_experts and fields.word("quant_method") == "fp8":
        experts = NVFP4 if fields.word("moe_quant_algo") == "nvfp4" else MXFP4
        return Quantization([(Modules(["experts"]), experts), *_fp8(fields)])
    method = "modelopt" if fields.get("quant_algo") else fields.require("quant_method", str).lower()
    if method not in _METHODS:
        raise UnknownQuantization(method)
    lists = "ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert"
    left_alone: list[Rule] = [
        (Modules(names), None) for name in lists if (names := fields.read(name, list[str]))
    ]
    return Quantization(left_alone + _METHODS[method](fields), _kv_dtype(fields))


def on_loading(method: str) -> Quantization:
    """What vLLM's `--quantization` makes of a checkpoint that is not quantized."""
    if method not in _ON_LOADING:
        raise ThresherError(
            f"--quantization {method} needs a checkpoint that is quantized already, and this one "
            f"is not; those that can be planned for it are {', '.join(_ON_LOADING)}"
        )
    modules, scheme = _ON_LOADING[method]
    return Quantization([(Modules([modules]), scheme)])
