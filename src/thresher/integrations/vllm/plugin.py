"""The entry point that vLLM loads in every process."""

import logging

from thresher.integrations.vllm.options import Options

SERVING = f"{__package__}.serving.backend.ThresherBackend"
CALIBRATING = f"{__package__}.calibrating.backend.CalibratingBackend"


def register() -> None:
    """Offers `--attention-backend CUSTOM`, which changes nothing until someone passes it.

    Another plugin keeps that slot unless one of our own commands started this engine. Only
    `thresher serve` turns DSA on.
    """
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    options = Options.current()
    if options.dsa:
        from thresher.integrations.vllm.dsa import hooks

        return hooks.install()
    slot = AttentionBackendEnum.CUSTOM
    if slot.is_overridden() and slot.get_path() not in (SERVING, CALIBRATING):
        if not Options.are_set():
            return
        logging.getLogger("vllm.thresher").warning("Thresher replaces %s", slot.get_path())
    register_backend(slot, CALIBRATING if options.calibrating else SERVING)
