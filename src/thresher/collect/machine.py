"""The GPU and the software that a collection is measured on, and the GPU's limits."""

import re
from dataclasses import dataclass
from typing import Any

from thresher import __version__
from thresher.errors import ThresherError
from thresher.integrations.vllm import compat

BF16_FLOPS_PER_CLOCK = {80: 2048, 86: 1024, 89: 1024, 90: 4096, 100: 8192, 103: 8192, 120: 1024}
"""Dense, per multiprocessor, by compute capability. FP8 is twice that, from 8.9 on."""

NVLINK_BYTES_PER_S = {80: 300e9, 90: 450e9, 100: 900e9, 103: 900e9}
PCIE_BYTES_PER_S = 64e9


@dataclass(frozen=True)
class Machine:
    device: str
    versions: dict[str, str]  # of vllm, torch and thresher
    sm_version: int
    multiprocessors: int
    clock_hz: int
    memory_bytes: int
    memory_bytes_per_s: int
    l2_bytes: int

    def __str__(self) -> str:
        """A collection is continued only where this is the same."""
        software = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.device} ({self.multiprocessors} multiprocessors), {software}"

    @property
    def system(self) -> str:
        """aiconfigurator's `--system`."""
        return re.sub(r"[^a-z0-9]+", "_", self.device.lower()).strip("_")

    def system_document(self) -> dict[str, Any]:
        """aiconfigurator's system file. `node` and `misc` are typical values, not measured."""
        generation = max((sm for sm in BF16_FLOPS_PER_CLOCK if sm <= self.sm_version), default=80)
        flops = BF16_FLOPS_PER_CLOCK[generation] * self.multiprocessors * self.clock_hz
        return {
            "data_dir": f"data/{self.system}",
            "gpu": {
                "mem_bw": self.memory_bytes_per_s,
                "mem_bw_empirical_scaling_factor": 0.8,
                "mem_empirical_constant_latency": 3e-6,
                "mem_capacity": self.memory_bytes,
                "l2_capacity": self.l2_bytes,
                "bfloat16_tc_flops": flops,
                "float16_tc_flops": flops,  # its name where tables are txt
                "int8_tc_flops": 2 * flops,
                **({"fp8_tc_flops": 2 * flops} if self.sm_version >= 89 else {}),
                "sm_version": self.sm_version,
            },
            "node": {
                "num_gpus_per_node": 8,
                "inter_node_bw": int(50e9),
                "intra_node_bw": int(NVLINK_BYTES_PER_S.get(generation, PCIE_BYTES_PER_S)),
                "pcie_bw": int(PCIE_BYTES_PER_S),
                "p2p_latency": 1e-5,
            },
            "misc": {
                "nccl_mem": {1: 0, 2: 400 << 20, 4: 400 << 20, 8: 400 << 20},
                "other_mem": 3584 << 20,
                "nccl_version": "2.26.2",
            },
        }


def detect() -> Machine:
    """Asks the running vLLM and the driver, never a folder's name or a table of cards."""
    import torch

    if not torch.cuda.is_available():
        raise ThresherError("collecting needs a CUDA GPU; --dry-run lists the cases without one")
    compat.require()
    import vllm
    from cuda.bindings import driver

    gpu = torch.cuda.get_device_properties(0)
    attributes = driver.CUdevice_attribute
    clock_khz, memory_khz, bus_bits = (
        driver.cuDeviceGetAttribute(attribute, driver.CUdevice(0))[1]
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
            attributes.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            attributes.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        )
    )
    return Machine(
        device=gpu.name,
        versions={"vllm": vllm.__version__, "torch": torch.__version__, "thresher": __version__},
        sm_version=10 * gpu.major + gpu.minor,
        multiprocessors=gpu.multi_processor_count,
        clock_hz=1000 * clock_khz,
        memory_bytes=gpu.total_memory,
        memory_bytes_per_s=2 * 1000 * memory_khz * bus_bits // 8,
        l2_bytes=gpu.L2_cache_size,
    )
