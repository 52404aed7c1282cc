"""How much memory CUDA reports for a GPU, which is less than its label says."""

import re
import subprocess
from dataclasses import dataclass

from thresher.errors import ThresherError

MEMORY_GIB = {
    "A10": 22.07,
    "A10G": 22.07,
    "A30": 23.5,
    "A40": 44.42,
    "A100 80GB": 79.25,
    "A100 40GB": 39.5,
    "A800 80GB": 79.25,
    "B200": 178.35,
    "B300": 267.69,
    "GB10": 121.63,
    "GB200": 184.0,
    "GH200 96GB": 94.5,
    "H20 96GB": 95.0,
    "H20 141GB": 139.8,
    "H100 80GB": 79.18,
    "H100 NVL 94GB": 93.09,
    "H200 141GB": 139.8,
    "H800 80GB": 79.18,
    "L4": 22.03,
    "L20": 44.4,
    "L40": 44.4,
    "L40S": 44.4,
    "RTX 3060": 11.63,
    "RTX 3090": 23.58,
    "RTX 4060": 7.62,
    "RTX 4080": 15.57,
    "RTX 4090": 23.52,
    "RTX 5080": 15.46,
    "RTX 5090": 31.36,
    "RTX 6000 Ada": 47.38,
    "RTX A5000": 23.56,
    "RTX A6000": 47.4,
    "RTX PRO 6000": 94.97,
    "T4": 14.56,
}
"""A name without a size means the first entry that has it."""

_NOISE = (
    r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\de?|blackwell|generation"
    r"|(server|workstation).edition"
)


@dataclass(frozen=True)
class Gpu:
    name: str  # empty if only the size is known
    memory_bytes: int


def _spelling(name: str) -> str:
    """Letters and digits only, with a size's unit cut down to `g`."""
    bare = re.sub(r"[^a-z0-9]", "", re.sub(_NOISE, "", name.lower()))
    return re.sub(r"(?<=\dg)i?b$", "", bare)


def find_gpu(name: str) -> Gpu:
    """`name` in any letter case, with or without maker, form factor, size and separators."""
    for known, gib in MEMORY_GIB.items():
        model = _spelling(re.sub(r" \d+GB$", "", known))
        labels = "|".join(map(str, range(int(gib), int(gib * 1.1) + 2)))
        if re.fullmatch(f"{model}(({labels})g?)?", _spelling(name)):
            return Gpu(known, round(gib * 2**30))
    raise ThresherError(
        f"no GPU named {name!r} is known; pass its --gpu-memory, or one of {', '.join(MEMORY_GIB)}"
    )


def local_gpu() -> Gpu | None:
    """This machine's smallest GPU. CUDA leaves out what the driver reserves."""
    query = "--query-gpu=name,memory.total,memory.reserved", "--format=csv,noheader,nounits"
    try:
        listed = subprocess.check_output(["nvidia-smi", *query], text=True, timeout=20)
        rows = [line.rsplit(",", 2) for line in listed.strip().splitlines()]
        gpus = [Gpu(name, (int(total) - int(reserved)) << 20) for name, total, reserved in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return min(gpus, key=lambda gpu: gpu.memory_bytes, default=None)
