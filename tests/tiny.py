"""Tiny models made on the spot, whose attention has something to skip."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_tokenizer():
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<end>",
        pad_token="<end>",
        chat_template=CHAT_TEMPLATE,
    )


def make_model(kind="llama", **overrides):
    """Equal biases on q and k make rotary attention fade with distance, faster in later heads."""
    settings = {
        "vocab_size": 320,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 4096,
        "attention_bias": True,
        "initializer_range": 0.08,
        "bos_token_id": 256,
        "eos_token_id": 256,
        "pad_token_id": 256,
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings | overrides))
    for layer in model.model.layers:
        q, k = layer.self_attn.q_proj.bias.data, layer.self_attn.k_proj.bias.data
        q.copy_(torch.linspace(1.0, 2.5, len(q) // 64).repeat_interleave(64))
        k.fill_(1.5)
    return model.eval()


def save_model(folder, kind="llama", **overrides):
    make_model(kind, **overrides).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def tokens(length, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def logprobs(model, text):
    """Of each token but the first."""
    ids = torch.tensor(text, device=model.device)
    return model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def save_deepseek(folder):
    """A DeepSeek-V3.2 of two dense layers and k = 512. Returns it in float32."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "q_lora_rank": 256, "vocab_size": 1024}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16, "index_topk": 512}
    sizes |= {"num_hidden_layers": 2, "first_k_dense_replace": 2, "n_routed_experts": 8}
    config = AutoConfig.for_model("deepseek_v32", max_position_embeddings=16384, **sizes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.float()


def save_glm(folder):
    """A GLM-5 of four dense layers and k = 128, whose odd layers have no indexer of their own."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "q_lora_rank": 64, "vocab_size": 320}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8, "index_topk": 128}
    sizes |= {"num_hidden_layers": 4, "first_k_dense_replace": 4, "n_routed_experts": 8}
    sizes |= {"index_topk_pattern": "FSFS", "indexer_rope_interleave": True}
    sizes |= {"max_position_embeddings": 1024, "initializer_range": 0.1, "eos_token_id": 256}
    sizes["rms_norm_eps"] = 1e-6  # which transformers gives the low-rank norms, whatever this says
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("glm_moe_dsa", **sizes)).eval()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model
