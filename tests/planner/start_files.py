"""Lays out the files of a start, for vLLM and for the planner alike."""

import json


def lay_out(start, folder):
    """Returns vLLM's options, in which a draft is named by its folder."""
    documents = {"config.json": start["config"], **start.get("files", {})}
    options = dict(start["options"])
    if "draft" in start:
        documents["draft/config.json"] = start["draft"]
        model = {"model": str(folder / "draft")}
        options["speculative_config"] = options["speculative_config"] | model
    for name, document in documents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(document))
    return options
