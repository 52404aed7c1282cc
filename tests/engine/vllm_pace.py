"""Serves one chunk on a host that is made slow or not: python vllm_pace.py MODEL SETTINGS SECONDS

A CPU has no race and no warm-up runs, so both are put in. It prints the counts of tokens.
"""

import json
import sys
import time

from vllm import LLM, SamplingParams
from vllm.v1.worker.cpu_worker import CPUWorker

from thresher.integrations.vllm.serving.worker import Worker
from thresher.policy.lead import Lead
from thresher.policy.pace import Costs

model, settings, seconds = sys.argv[1:]
ALWAYS, warm_up = [(1, 1), (8192, 1)], CPUWorker.compile_or_warm_up_model
LEAD = Lead(ALWAYS, ALWAYS, ALWAYS, ALWAYS, [], Costs(score=1e-4))  # 200 ms for the chunk


def warm_up_with_runs(self):
    worker = Worker.of(self.vllm_config)
    worker.leads = dict.fromkeys(worker.leads, LEAD)
    layer = self.get_model().model.layers[1]
    with layer.register_forward_pre_hook(lambda *_: time.sleep(float(seconds))):
        for _ in range(3):
            self.model_runner._dummy_run(1)
    return warm_up(self)


CPUWorker.compile_or_warm_up_model = warm_up_with_runs
llm = LLM(model, enforce_eager=True, dtype="float32", **json.loads(settings))
llm.generate({"prompt_token_ids": [5] * 2000}, SamplingParams(max_tokens=1))
print(json.dumps(llm.collective_rpc("thresher", args=("counts",))[0]["tokens"]))
