"""What kernels need to know of a device."""

from functools import cache

import torch


@cache
def multiprocessors(device: torch.device) -> int:
    """1 under Triton's interpreter."""
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def capability(device: torch.device) -> int:
    """90 for a Hopper, and so on; 0 for anything but an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip is not None:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def is_hopper(device: torch.device) -> bool:
    return capability(device) == 90
