"""What a calibration comes to, in sentences: its quality, its gain, and what both hold for."""

from thresher.policy.record import Record
from thresher.policy.speed import Speed

LEAST_GAIN = 1.05
"""A smaller speed-up is lost in a server's other work."""


def quality(record: Record) -> str:
    if not record.quality:
        return f"Not verified: {record.goal} was read off a stored curve."
    worst, last = max(record.quality, key=lambda row: row.kl), record.quality[-1]
    # A target of sparsity sets no bound on quality.
    state = f"Verified for {record.goal}" if record.goal.max_kl else f"Tuned for {record.goal}"
    bound = f", or {worst.kl_bound:.4f} with its standard error" * (worst.kl_bound > worst.kl)
    return (
        f"{state}, up to {last.length} tokens. On held-out text the highest KL is {worst.kl:.4f}"
        f"{bound}. At {last.length} tokens, prefill skips {last.prefill_sparsity:.0%} and decode "
        f"{last.decode_sparsity:.0%}."
    )


def gain(speed: Speed | None) -> str:
    if speed is None:
        return "No speed-up was measured; calibrating with vLLM on a GPU predicts it."
    first = speed.first_token[-1]
    parts = [f"{first} for the first token"]
    if outputs := [own for own in speed.output_token if own.length == first.length]:
        most = max(outputs, key=lambda own: own.requests)
        parts.append(f"{most} for output tokens with {most.requests} at once")
    paying = [g.length for g in speed.first_token + speed.output_token if g.speedup >= LEAST_GAIN]
    start = f"It gains from {min(paying)} tokens on." if paying else "It gains at no length here."
    return f"On {speed.device} at {first.length} tokens, expect {', and '.join(parts)}. {start}"


def provenance(record: Record) -> dict[str, object]:
    """By label, whatever is known."""
    facts: dict[str, object] = {"model": f"{record.model}: {record.shape}"}
    if origin := record.provenance:
        setup = origin.setup
        facts |= {
            "weights' fingerprint": setup.weights,
            "revision": setup.revision,
            "RoPE scaling": setup.rope_scaling,
            "RoPE base": setup.rope_theta and f"{setup.rope_theta:,.0f}",
            "KV cache type": setup.kv_cache_dtype,
            "quantization": setup.quantization,
            "texts": origin.texts,
        }
    if record.quality:
        facts["held-out texts"] = max(row.texts for row in record.quality)
    return {label: value for label, value in facts.items() if value is not None}
