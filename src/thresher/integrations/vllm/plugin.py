"""The entry point that vLLM loads in every process."""

import logging
import os

from thresher.integrations.vllm.options import SWITCH, Options, sent_to_ray

CUSTOM = f"{__package__}.custom.CustomBackend"


def register() -> None:
    """Changes nothing unless a variable turns Thresher on, or `--attention-backend CUSTOM` does.

    Another plugin keeps that slot, unless calibration started this engine.
    """
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    options = Options.current()
    if options.dsa:
        from thresher.integrations.vllm.dsa import hooks as dsa_hooks

        return dsa_hooks.install()
    if Options.are_set():
        from thresher.integrations.vllm import hooks

        hooks.install()
        if SWITCH in os.environ:
            os.environ.update(sent_to_ray(SWITCH))
    slot = AttentionBackendEnum.CUSTOM
    if slot.is_overridden() and slot.get_path() != CUSTOM:
        if not options.calibrating:
            return
        logging.getLogger("vllm.thresher").warning("Thresher replaces %s", slot.get_path())
    register_backend(slot, CUSTOM)
