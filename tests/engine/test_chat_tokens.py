"""A logged chat becomes the tokens that vLLM's endpoint makes of it."""

import json
import shutil
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from thresher.bench.server import Server
from thresher.calibration.prompts import reading
from thresher.integrations.tokenizer import HubTokenizer

CASES = Path(__file__).parents[1] / "calibration/prompts"

ALL_ELSE = (
    "{% for key in ('name', 'tool_call_id', 'reasoning', 'reasoning_content') if key in m %}"
    "{{ key }}={{ m[key] }} {% endfor %}"
    "{% for call in m.tool_calls %}{{ call.id }} {{ call.function | tojson }}{% endfor %}\n"
    "{% endfor %}{{ tools | tojson }} {{ enable_thinking }} {{ add_generation_prompt }}"
)
TEMPLATES = {
    "strings": "{% for m in messages %}[{{ m.role }}] {{ m.content }} " + ALL_ELSE,
    "parts": "{% for m in messages %}[{{ m.role }}] {% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}({{ part.text }}){% endfor %}{% endif %} " + ALL_ELSE,
}
"""They show all that a template is given."""

USER = {"role": "user", "content": "Hi"}
PARTS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
CALL = {"type": "function", "id": "a", "function": {"name": "f", "arguments": ""}}
REQUESTS = [
    {"messages": [{"role": "system", "content": PARTS}, USER | {"content": PARTS, "name": "n"}]},
    {"messages": [USER, {"role": "assistant", "content": "Ho", "reasoning": "So"}]},
    {"messages": [USER, {"role": "assistant", "content": "Ho"}], "add_generation_prompt": False},
    {"messages": [{"role": "developer", "content": "Be brief"}, USER]},
    {"messages": [{"role": "system", "content": "A"}, USER, {"role": "developer", "content": "B"}]},
    {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}},
    {
        "messages": [
            USER,
            {"role": "assistant", "content": "Wait", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": PARTS},
        ],
        "tools": [{"function": {"strict": True, "parameters": {}, "name": "f"}}],
    },
    *(
        json.loads((CASES / f"{name}.jsonl").read_text())
        for name in ("tool_calls", "content_parts")
    ),
]


@pytest.mark.parametrize(
    "vllm", ["0.26.0", pytest.param("0.35.0", marks=pytest.mark.slow)], indirect=True
)
def test_chats_are_tokenized_as_the_server_does(vllm, model_folder, tmp_path):
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, REQUESTS)))
    prompts = [entry.prompt for entry in reading.read(tmp_path / "log.jsonl").entries]
    command = [vllm.python, "-m", "vllm.entrypoints.cli.main", "serve", str(model_folder)]
    command += ["--trust-request-chat-template", *vllm.server_flags()]
    with Server(command, vllm.environment) as server:
        server.wait()
        for name, template in TEMPLATES.items():
            folder = shutil.copytree(model_folder, tmp_path / name)
            (folder / "chat_template.jinja").write_text(template)
            tokenizer = HubTokenizer(str(folder))
            for request, prompt in zip(REQUESTS, prompts, strict=True):
                body = json.dumps(request | {"chat_template": template}).encode()
                post = Request(f"{server.url}/tokenize", body, {"Content-Type": "application/json"})
                with build_opener(ProxyHandler({})).open(post, timeout=60) as response:
                    served = json.load(response)["tokens"]
                own = tokenizer.encode_prompt(prompt)
                assert tokenizer.decode(own) == tokenizer.decode(served)
                assert own == served
