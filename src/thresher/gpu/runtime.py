"""Compiles, loads and launches CUDA sources."""

import ctypes
import io
import re
from collections.abc import Callable, Hashable, Mapping
from functools import cache, lru_cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from cuda.core import Program, ProgramOptions
from torch import Tensor

from thresher.gpu import devices
from thresher.gpu.launches import Launch, Run, current_stream
from thresher.gpu.structs import Struct

TENSOR_MAP_BYTES = 128
SOURCES = Path(str(files("thresher")))
"""Where the paths of `#include` start."""


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"CUDA call failed: {result[0]!r}")
    return result[-1]


class Build(NamedTuple):
    """One variant of the kernel `name`, which is in `name`.cu of a package.

    The kernel takes one `struct Params`, declared there or in a header that it includes.
    """

    package: str
    name: str
    defines: Mapping[str, int]
    threads: int
    shared_bytes: int
    starts_early: bool = False  # in a graph, before the last kernel has ended; see `await_turn`

    @property
    def source(self) -> str:
        return files(self.package).joinpath(f"{self.name}.cu").read_text(encoding="utf-8")

    def struct(self, name: str = "Params") -> Struct:
        return Struct(_with_headers(self.source), name)


def _with_headers(source: str) -> str:
    texts, seen = [source], set[str]()
    for text in texts:
        for header in set(re.findall(r'^#include "(.+)"', text, re.MULTILINE)) - seen:
            seen.add(header)
            texts.append((SOURCES / header).read_text(encoding="utf-8"))
    return "\n".join(texts)


def compile_cubin(build: Build, capability: int, *also_check: str) -> tuple[bytes, str]:
    """Machine code for such a GPU, and the compiler's log. Needs no GPU.

    It fails unless `Params`, and the structures in `also_check`, are laid out as we read them.
    """
    options = ProgramOptions(
        name=f"{build.name}.cu",
        arch=f"sm_{capability}{'a' if capability == 90 else ''}",
        std="c++20",
        device_as_default_execution_space=True,
        ptxas_options="-v",
        include_path=str(SOURCES),
        define_macro=[(name, f"{value:d}") for name, value in build.defines.items()],
    )
    checks = "".join(build.struct(name).assertions() for name in ("Params", *also_check))
    log = io.StringIO()
    compiled = Program(build.source + checks, "c++", options).compile("cubin", logs=log)
    return bytes(compiled.code), log.getvalue()


def _clustered(ctas: int) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = attribute.value.clusterDim
    size.x, size.y, size.z = ctas, 1, 1
    return attribute


def _early() -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


class Kernel:
    """A kernel loaded on the current device."""

    def __init__(self, build: Build) -> None:
        self.build, self._device, self._params = build, torch.cuda.current_device(), build.struct()
        capability = devices.capability(torch.device("cuda", self._device))
        self._starts_early = build.starts_early and capability >= 90
        cubin, _ = compile_cubin(build, capability)
        module = checked(driver.cuModuleLoadData(cubin))
        self._function = checked(driver.cuModuleGetFunction(module, build.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, build.shared_bytes))
        self._block = build.threads, 1, 1, build.shared_bytes

    def launch(self, ctas: int, params: Mapping[str, Any], cluster: int = 1) -> Launch:
        """`cluster` is the number of neighbouring CTAs that see each other's shared memory."""
        assert cluster == 1 or not self._starts_early
        values, bind = self._params.fields(params), partial(self._bind, ctas, cluster)
        (run := bind(values))()
        return Launch(run, self._params.offsets, values, bind)

    def _bind(self, ctas: int, cluster: int, values: list[Any]) -> Run:
        pointer = ctypes.c_char_p(self._params.pack(*values))

        def run() -> None:
            stream, arguments = current_stream(self._device), (ctypes.addressof(pointer), 0)
            early = self._starts_early and torch.cuda.is_current_stream_capturing()
            if cluster == 1 and not early:
                checked(
                    driver.cuLaunchKernel(
                        self._function, ctas, 1, 1, *self._block, stream, *arguments
                    )
                )
            else:
                config = self._config(ctas, stream, _early() if early else _clustered(cluster))
                checked(driver.cuLaunchKernelEx(config, self._function, *arguments))

        return run

    def _config(self, ctas: int, stream: int, attribute: Any) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = ctas, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = self._block
        config.hStream, config.attrs, config.numAttrs = driver.CUstream(stream), [attribute], 1
        return config


_kernels: dict[tuple[int, str], Kernel] = {}


@cache
def kernel(device: int, builder: Callable[..., Build], *variant: Hashable) -> Kernel:
    """`builder(*variant)`, compiled once for each device, also where variants build alike."""
    build = builder(*variant)
    if (key := (device, repr(build))) not in _kernels:
        _kernels[key] = Kernel(build)
    return _kernels[key]


def tensor_map(pages: Tensor, box_rows: int) -> bytes:
    """Describes `[pages, rows, heads, head_dim]` to the copy engine, in boxes 128 bytes wide.

    cuda.core's tensor maps do not give their bytes, which a kernel's `Params` holds.
    """
    return _encode(pages.data_ptr(), pages.shape, pages.stride(), pages.itemsize, box_rows)


@lru_cache(maxsize=1024)
def _encode(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, box_rows: int
) -> bytes:
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
            4,
            address,
            [driver.cuuint64_t(shape[axis]) for axis in (3, 1, 2, 0)],
            [driver.cuuint64_t(itemsize * strides[axis]) for axis in (1, 2, 0)],
            [driver.cuuint32_t(size) for size in (128 // itemsize, box_rows, 1, 1)],
            [driver.cuuint32_t(1)] * 4,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
