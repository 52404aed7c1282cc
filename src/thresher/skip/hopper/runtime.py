"""Compiles, loads and launches the CUDA sources in this folder."""

import ctypes
from collections.abc import Mapping
from functools import lru_cache
from importlib.resources import files
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

TENSOR_MAP_BYTES = 128
HEADER = "primitives.cuh"


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA call failed: {result[0]!r}")
    return result[-1]


def compile_cubin(name: str, defines: Mapping[str, int]) -> tuple[bytes, str]:
    """`name`.cu as machine code for sm_90a, and the compiler's log. Needs no GPU."""
    source, header = (files(__package__).joinpath(f).read_bytes() for f in (f"{name}.cu", HEADER))
    program = _checked(
        nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), 1, [header], [HEADER.encode()])
    )
    options = [b"-arch=sm_90a", b"-std=c++20", b"-default-device", b"--ptxas-options=-v"]
    options += [f"-D{key}={value:d}".encode() for key, value in defines.items()]
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        if failed:
            raise RuntimeError(f"{name}.cu did not compile:\n{log.decode()}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), log.decode().rstrip("\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """The kernel `name` of `name`.cu, loaded on the current device. It takes one structure."""

    def __init__(
        self, name: str, defines: Mapping[str, int], threads: int, shared_bytes: int
    ) -> None:
        module = _checked(driver.cuModuleLoadData(compile_cubin(name, defines)[0]))
        self._function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        self._device = torch.cuda.current_device()
        self._block = threads, 1, 1, shared_bytes

    def launch(self, blocks: int, params: bytes) -> None:
        # The device's structure is padded to the alignment of its tensor maps.
        pointer = ctypes.c_char_p(params + bytes(-len(params) % 64))
        stream = torch.cuda.current_stream(self._device).cuda_stream
        _checked(
            driver.cuLaunchKernel(
                self._function, blocks, 1, 1, *self._block, stream, ctypes.addressof(pointer), 0
            )
        )


def tensor_map(pages: Tensor, box_rows: int) -> bytes:
    """Describes 16-bit `[pages, rows, heads, head_dim]` to the copy engine, in 64-column boxes."""
    return _encode(pages.data_ptr(), pages.shape, pages.stride(), box_rows)


@lru_cache(maxsize=1024)
def _encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...], box_rows: int) -> bytes:
    encoded = _checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4,
            address,
            [driver.cuuint64_t(shape[axis]) for axis in (3, 1, 2, 0)],
            [driver.cuuint64_t(2 * strides[axis]) for axis in (1, 2, 0)],
            [driver.cuuint32_t(size) for size in (64, box_rows, 1, 1)],
            [driver.cuuint32_t(1)] * 4,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
