"""Makes a module a plugin of vLLM without installing it."""

from pathlib import Path


def declare(folder, module, **groups):
    """vLLM finds it where `folder` is on the path. Each group maps plugins' names to functions."""
    metadata = Path(folder, f"{module}-0.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 0\n")
    lines = []
    for group, plugins in groups.items():
        lines.append(f"[vllm.{group}_plugins]")
        lines += [f"{name} = {module}:{function}" for name, function in plugins.items()]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
