"""How much memory CUDA reports for a GPU, which is less than its label says."""

import re
import subprocess
from dataclasses import dataclass
from enum import StrEnum

from thresher.errors import ThresherError

MEMORY_GIB = {
    "A10": 22.07,
    "A10G": 22.07,
    "A30": 23.5,
    "A40": 44.42,
    "A100 80GB": 79.25,
    "A100 40GB": 39.5,
    "A800 80GB": 79.25,
    "A800 40GB": 39.5,
    "B200": 178.35,
    "B300": 267.69,
    "GB10": 121.63,
    "GB200": 184.0,
    "GB300": 276.5,
    "GH200 96GB": 94.5,
    "GH200 144GB": 142.5,
    "H20 96GB": 95.0,
    "H20 141GB": 139.8,
    "H100 80GB": 79.18,
    "H100 NVL 94GB": 93.09,
    "H200 141GB": 139.8,
    "H200 NVL 141GB": 139.8,
    "H800 80GB": 79.18,
    "L4": 22.03,
    "L20": 44.4,
    "L40": 44.4,
    "L40S": 44.4,
    "RTX 3060": 11.63,
    "RTX 3090": 23.58,
    "RTX 3090 Ti": 23.55,
    "RTX 4060": 7.62,
    "RTX 4060 Ti 16GB": 15.58,
    "RTX 4060 Ti 8GB": 7.62,
    "RTX 4070 Ti SUPER": 15.57,
    "RTX 4080": 15.57,
    "RTX 4080 SUPER": 15.57,
    "RTX 4090": 23.52,
    "RTX 4090 D": 23.52,
    "RTX 5060 Ti 16GB": 15.46,
    "RTX 5060 Ti 8GB": 7.52,
    "RTX 5070 Ti": 15.46,
    "RTX 5080": 15.46,
    "RTX 5090": 31.36,
    "RTX 5090 D": 31.36,
    "RTX 6000 Ada": 47.38,
    "RTX A4000": 15.61,
    "RTX A5000": 23.56,
    "RTX A6000": 47.4,
    "RTX PRO 6000": 94.97,
    "T4": 14.56,
}
"""A name without a size means the first entry that has it."""

_NOISE = (
    r"nvidia|geforce|tesla|rtx|sxm\d?([ _-]ac\b)?|pcie|hbm\de?|blackwell|generation|max.?q"
    r"|(server|workstation)(.edition)?"
)
_OTHER_NAMES = {"h203e": "H20 141GB", "dgxspark": "GB10", "spark": "GB10", "gh200480g": "GH200"}
"""By their `_spelling`. A GH200's 480 GB are its CPU's."""


class Links(StrEnum):
    """How the GPUs of one server are joined."""

    PCIE = "PCIe"  # or by bridges between pairs
    NVLINK = "NVLink"
    MULTICAST = "NVLink with multicast"  # through the switches of Hopper and later servers


@dataclass(frozen=True)
class Gpu:
    name: str  # empty if only the size is known
    memory_bytes: int
    links: Links = Links.MULTICAST


def links_of(name: str) -> Links:
    """A server GPU whose name gives no form factor is taken to be the SXM one."""
    bare = _spelling(name)
    if re.search("pcie|nvl(?!72)", name.lower()):
        return Links.PCIE
    if re.match("h100|h20|h800|g?b[23]00", bare):
        return Links.MULTICAST
    return Links.NVLINK if re.match("a[18]00(?!0)|gh200", bare) else Links.PCIE


def _spelling(name: str) -> str:
    """Letters and digits only, with a size's unit cut down to `g`."""
    bare = re.sub(r"[^a-z0-9]", "", re.sub(_NOISE, "", name.lower()))
    return re.sub(r"(?<=\dg)i?b$", "", bare)


def find_gpu(name: str) -> Gpu:
    """`name` in any letter case, with or without maker, form factor, size and separators."""
    spelling = _spelling(_OTHER_NAMES.get(_spelling(name), name))
    for known, gib in MEMORY_GIB.items():
        model = _spelling(re.sub(r" \d+GB$", "", known))
        labels = "|".join(map(str, range(int(gib), int(gib * 1.1) + 2)))
        if re.fullmatch(f"{model}(({labels})g?)?", spelling):
            return Gpu(known, round(gib * 2**30), links_of(name))
    raise ThresherError(
        f"no GPU named {name!r} is known; pass its --gpu-memory, or one of {', '.join(MEMORY_GIB)}"
    )


def local_gpu() -> Gpu | None:
    """This machine's smallest GPU. CUDA leaves out what the driver reserves."""
    query = "--query-gpu=name,memory.total,memory.reserved", "--format=csv,noheader,nounits"
    try:
        listed = subprocess.check_output(["nvidia-smi", *query], text=True, timeout=20)
        rows = [line.rsplit(",", 2) for line in listed.strip().splitlines()]
        gpus = [
            Gpu(name, (int(total) - int(reserved)) << 20, links_of(name))
            for name, total, reserved in rows
        ]
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return min(gpus, key=lambda gpu: gpu.memory_bytes, default=None)
