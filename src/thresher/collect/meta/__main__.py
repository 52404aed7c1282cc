"""python -m thresher.collect.meta FOLDER answers the question that the planner left in FOLDER."""

import sys
from pathlib import Path

import msgspec

from thresher.collect.meta import stand_in
from thresher.planner.built import ANSWER, BUDGET, FAILURE, QUESTION, Answer, BuiltLayer, Question


def main(folder: Path) -> None:
    question = msgspec.json.decode((folder / QUESTION).read_bytes(), type=Question)
    stand_in.install(folder)
    from vllm.config import set_current_vllm_config
    from vllm.utils.torch_utils import set_default_torch_dtype

    from thresher.collect.meta import describe, model

    config = model.configure(question.model, question.options)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        stage = model.build(config)
        layers = describe.layers(config, stage)
        rest = layers.pop(describe.OUTSIDE, BuiltLayer())
        answer = Answer(
            [layers[index] for index in sorted(layers)],
            rest,
            bool(getattr(config.model_config.hf_text_config, "tie_word_embeddings", False)),
            config.cache_config.block_size,
            model.is_packed(config, [stage]),
            model.capacity(config, [stage], BUDGET)["kv_tokens"],
        )
    (folder / ANSWER).write_bytes(msgspec.json.encode(answer))


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except Exception as error:  # vLLM has no error of its own for a model that it cannot build
        lines = [line.strip() for line in str(error).splitlines()]
        cause = next((line for line in lines if line.startswith("Value error")), "".join(lines[:1]))
        Path(sys.argv[1], FAILURE).write_text(f"{type(error).__name__}: {cause}")
        raise
