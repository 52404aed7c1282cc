from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PlainCpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        """On x86 vLLM expects its CPU build's kernels."""
        return CpuArchEnum.OTHER

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *args, **kwargs):
        """vLLM's own CPU platform ignores the user's choice."""
        return selected_backend.get_path() if selected_backend else "cpu_vllm.dense.DenseBackend"
