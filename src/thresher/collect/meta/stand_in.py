"""Makes this process's vLLM build models as it would for a Hopper GPU, without any kernels.

What it changes cannot be undone, so it is for a process that does nothing else.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch

_KERNEL_PACKAGES = ("cutlass", "quack", "tilelang")
_OPTIONAL_PACKAGES = ("torchvision", "cuda")
_KERNEL_MODULES = ("cute_dsl.", "cutedsl", "allreduce_rms_fusion")


class Blanks(MetaPathFinder, Loader):
    """Modules that compile or look up kernels as they are imported."""

    def __init__(self, packages: tuple[str, ...]) -> None:
        self._packages = packages

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        blank = name.split(".")[0] in self._packages or any(s in name for s in _KERNEL_MODULES)
        return ModuleSpec(name, self, is_package=True) if blank else None

    def create_module(self, spec: ModuleSpec) -> Any:
        return MagicMock()

    def exec_module(self, module: Any) -> None:
        pass


def _attention_backend(selected_backend: Any, attn_selector_config: Any, **_: Any) -> str:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if attn_selector_config.use_sparse:
        backend = AttentionBackendEnum.FLASHMLA_SPARSE
    elif attn_selector_config.use_mla:
        backend = AttentionBackendEnum.TRITON_MLA
    else:
        backend = AttentionBackendEnum.TRITON_ATTN
    kernels = MagicMock(dcp_world_size=1, pcp_world_size=1)
    kernels.get_fp8_ds_mla_row_bytes.return_value = 656
    backend.get_class().get_impl_cls = staticmethod(lambda: lambda *_, **__: kernels)
    return str(backend.get_path())


def _choose_platform() -> None:
    """One that vLLM has no special case for, so that no model takes its variant for CPUs."""
    from vllm import platforms
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import CpuArchEnum, DeviceCapability, Platform, PlatformEnum

    answers: dict[str, Any] = {
        "get_cpu_architecture": lambda: CpuArchEnum.OTHER,
        "get_device_capability": lambda device_id=0: DeviceCapability(9, 0),
        "get_attn_backend_cls": _attention_backend,
        "check_and_update_config": lambda config: None,
        "support_hybrid_kv_cache": lambda: True,
        "uses_standalone_cpu_model_runner": lambda: False,
        "import_kernels": lambda: None,
    }
    members: dict[str, Any] = {name: staticmethod(answer) for name, answer in answers.items()}
    members["update_block_size_for_backend"] = vars(Platform)["update_block_size_for_backend"]
    members["_enum"] = PlatformEnum.UNSPECIFIED
    platforms._current_platform = type("StandIn", (CpuPlatform,), members)()


def _leave_kernels_out() -> None:
    import vllm.config
    from vllm.model_executor.layers.attention import mla_attention
    from vllm.model_executor.layers.fused_moe import config as experts
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as delta_net
    from vllm.v1.attention.backends.mla import prefill

    mla_attention.get_mla_prefill_backend = prefill.get_mla_prefill_backend = MagicMock()
    kernel = UnquantizedMoeBackend.TRITON, MagicMock(is_monolithic=lambda: False)
    method.select_unquantized_moe_backend = lambda *_, **__: kernel
    # It refuses experts without a gate on any other platform.
    experts.current_platform = MagicMock(wraps=experts.current_platform, is_cuda_alike=lambda: True)
    # DeltaNet's CUDA kernels save a state after each chunk.
    delta_net.QwenGatedDeltaNetAttention.get_cache_checkpoint_alignment = lambda _: 64
    # Choosing a quantized kernel needs the GPU. The planner applies the quantization itself.
    vllm.config.ModelConfig._verify_quantization = lambda _: None
    vllm.config.vllm.HAS_TRITON = True  # which the choice of model runner asks
    torch.ops._C = MagicMock()  # type: ignore[attr-defined]
    torch.cuda.Stream = torch.cuda.Event = MagicMock  # type: ignore[misc]


def install(scratch: Path) -> None:
    """Also forms a world of one rank, which meets through a file in `scratch`."""
    _choose_platform()
    for name in "transformers.processing_utils", "xgrammar":  # they must see what is absent
        import_module(name)
    from vllm import config, distributed
    from vllm.model_executor.model_loader import utils as loading
    from vllm.model_executor.models import registry

    _leave_kernels_out()
    absent = tuple(name for name in _OPTIONAL_PACKAGES if not find_spec(name))
    sys.meta_path.insert(0, Blanks(_KERNEL_PACKAGES + absent))
    registry._run_in_subprocess = lambda inspect: inspect()  # which would lack all of this
    loading.record_metadata_for_reloading = lambda _: None  # slow, and of no use here
    distributed.init_distributed_environment(1, 0, (scratch / "world").as_uri(), 0, "gloo")
    with config.set_current_vllm_config(config.VllmConfig()):
        distributed.initialize_model_parallel(1, 1)
