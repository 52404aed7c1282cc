"""Spares Triton's interpreter work that changes no result, and takes most of its time."""

from dataclasses import replace

from triton.runtime import interpreter


def spare_idle_work():
    # It computes a check for overflow at each integer operation, which it asserts only in debug.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # A launch patches the modules that a kernel uses, and each call within it patches them again.
    patch, call = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch(*args, **kwargs):
        scopes.clear()
        return call(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch
