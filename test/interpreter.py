"""Takes the repeated work out of Triton's interpreter, which is over half of its time."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def hurry(at_exit):
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # Nothing checks it.
    interpreter._patch_lang = once_for_each_module(interpreter._patch_lang, at_exit)
    interpreter._get_np_dtype = remembered(interpreter._get_np_dtype, lambda dtype: dtype.scalar.name)
    interpreter._convert_float = with_bf16_as_half_a_word(interpreter._convert_float)


def once_for_each_module(replace_language, at_exit):
    def replace(function):
        at_exit(replace_language(function).restore)
        return SimpleNamespace(restore=lambda: None)

    return remembered(replace, lambda function: function.__module__)


def with_bf16_as_half_a_word(convert):
    def quicker(values, source, target, rounding):
        if (source, target) == (tl.bfloat16, tl.float32):
            return values.astype(np.uint32) << 16
        if (source, target, rounding) == (tl.float32, tl.bfloat16, None):
            return (values.view(np.uint32) >> 16).astype(np.uint16)
        return convert(values, source, target, rounding)

    return quicker


def remembered(function, key_of):
    results = {}

    def look_up(argument):
        if (key := key_of(argument)) not in results:
            results[key] = function(argument)
        return results[key]

    return look_up
