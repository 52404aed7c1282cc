"""Compiles, loads and launches CUDA sources."""

import ctypes
from collections.abc import Callable, Hashable, Mapping
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from thresher.gpu import devices
from thresher.gpu.launches import Launch, current_stream

TENSOR_MAP_BYTES = 128


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA call failed: {result[0]!r}")
    return result[-1]


class Build(NamedTuple):
    """One variant of the kernel `name`, which is in `name`.cu of a package.

    It may include the headers of that package, of its parent and of this one.
    """

    package: str
    name: str
    defines: Mapping[str, int]
    threads: int
    shared_bytes: int


def compile_cubin(build: Build, capability: int) -> tuple[bytes, str]:
    """Machine code for such a GPU, and the compiler's log. Needs no GPU."""
    name, defines = build.name, build.defines
    source = files(build.package).joinpath(f"{name}.cu").read_bytes()
    headers = {
        file.name.encode(): file.read_bytes()
        for package in (__package__, build.package.rpartition(".")[0], build.package)
        for file in files(package).iterdir()
        if file.name.endswith(".cuh")
    }
    program = _checked(
        nvrtc.nvrtcCreateProgram(
            source, f"{name}.cu".encode(), len(headers), list(headers.values()), list(headers)
        )
    )
    arch = f"-arch=sm_{capability}{'a' if capability == 90 else ''}"
    options = [arch.encode(), b"-std=c++20", b"-default-device", b"--ptxas-options=-v"]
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
    """A kernel loaded on the current device. It takes one structure."""

    def __init__(self, build: Build) -> None:
        self._device = torch.cuda.current_device()
        cubin, _ = compile_cubin(build, devices.capability(torch.device("cuda", self._device)))
        module = _checked(driver.cuModuleLoadData(cubin))
        self._function = _checked(driver.cuModuleGetFunction(module, build.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, build.shared_bytes))
        self._block = build.threads, 1, 1, build.shared_bytes

    def launch(self, blocks: int, params: bytes, cluster: int = 1) -> Launch:
        """`cluster` is the number of neighbouring blocks that see each other's shared memory."""
        # The device's structure is padded to the alignment of its tensor maps.
        pointer = ctypes.c_char_p(params + bytes(-len(params) % 64))

        def run(stream: int) -> None:
            arguments = ctypes.addressof(pointer), 0
            if cluster == 1:
                _checked(
                    driver.cuLaunchKernel(
                        self._function, blocks, 1, 1, *self._block, stream, *arguments
                    )
                )
            else:
                config = self._clustered(blocks, cluster, stream)
                _checked(driver.cuLaunchKernelEx(config, self._function, *arguments))

        run(current_stream(self._device))
        return run

    def _clustered(self, blocks: int, cluster: int, stream: int) -> Any:
        attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = self._block
        config.hStream, config.attrs, config.numAttrs = driver.CUstream(stream), [attribute], 1
        return config


@cache
def kernel(_device: int, build: Callable[..., Build], *variant: Hashable) -> Kernel:
    """`build(*variant)`, compiled once for each device."""
    return Kernel(build(*variant))


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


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
