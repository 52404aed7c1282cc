"""e4m3 by integer arithmetic, since Triton has no such type before sm_89."""

import triton
import triton.language as tl

from thresher.dsa import caches

FP8_MAX = tl.constexpr(caches.FP8_MAX)


@triton.jit
def encode(values: tl.tensor) -> tl.tensor:
    """The bytes of float32 `values`, saturated and rounded to the nearest, ties to even."""
    size = tl.minimum(tl.abs(values), FP8_MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Beside 2^14, float32's last place is e4m3's smallest step.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) - (141 << 23)
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (sign | tl.where(size < 0.015625, subnormal, normal)).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    """The float16 values of uint8 `codes`, divided by 256."""
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def power_of_two_scale(vectors: tl.tensor) -> tl.tensor:
    """See `caches.quantise`. `vectors` is 2-D."""
    exact = tl.div_rn(tl.maximum(tl.max(tl.abs(vectors), 1), 1e-4), FP8_MAX)
    return ((exact.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
