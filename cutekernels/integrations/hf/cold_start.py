"""At a model's first training step: compiles its kernels in parallel, and says if the card needs a set-up."""

import contextlib
import functools
import logging
import os
import shlex
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels import _compiling
from cutekernels._compat import (
    has_global_hooks,
    is_compiled,
    is_fsdp1,
    is_replica,
    is_transforming,
    tree_map_only,
)
from cutekernels._terminal import is_rank_zero
from cutekernels.dispatch import backends
from cutekernels.dispatch.arch import Arch, arch_of
from cutekernels.dispatch.choice import CUTEDSL, current
from cutekernels.dispatch.context import is_capturing
from cutekernels.dispatch.explain import rehearsal
from cutekernels.dispatch.meta import autocast_dtype_on, on_meta
from cutekernels.dispatch.records import Call
from cutekernels.engines.cute import cache
from cutekernels.engines.cute.gemm import switch
from cutekernels.integrations.hf import previews, trl
from cutekernels.integrations.hf.masks import is_cache
from cutekernels.integrations.hf.plain_steps import has_a_librarys_forward
from cutekernels.integrations.probes.trials import isolated
from cutekernels.integrations.rewrite import Function
from cutekernels.ops.attention.ahead import passes_in

_MEDIA = "pixel_", "image_", "video_", "input_features", "mm_token_type_ids", "token_type_ids"
_prepared: "weakref.WeakSet[Module]" = weakref.WeakSet()
forget = _prepared.discard  # For a model that has just been patched.


def is_due(model: Module) -> bool:
    if model in _prepared or not (model.training and torch.is_grad_enabled()) or is_replica(model):
        return False
    return not (rehearsal.get() or is_transforming() or is_capturing(next(model.parameters()).device))


def prepare(model: Any, run: Function, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """For a call of the model, which `run` would make. One rank on each machine starts workers.

    The step does not wait for them, as they take seconds to start. It compiles any kernel that the cache
    still lacks, and so the workers begin with the step's last.
    """
    _prepared.add(model)
    device = next(model.parameters()).device
    if os.environ.get("LOCAL_RANK", "0") != "0" or not (arch := _arch_for_cutedsl(device)):
        return
    if any(map(is_cache, (*args, *kwargs.values()))) or not _keeps_to_itself(model):
        return
    forward = functools.partial(_forward, trl.forward_of(model), run, trl.is_summed(), args, kwargs)
    calls = _foresee(model, forward, arch, autocast_dtype_on(device.type))
    missing = [each for each in _compiling.launches_in(calls) if not _compiling.is_cached(each, arch)]
    workers = _compiling.usual_workers()
    if len(missing) >= _compiling.FEWEST_FOR_WORKERS and workers > 1 and not cache.write_problem():
        passes = [each for each in passes_in(calls) if each.phase == "backward"]
        _in_background(functools.partial(_compiling.compile_all, missing[::-1], arch, workers, passes))
    if is_rank_zero() and lacks_set_up(calls):
        _say_once(f"cutekernels: {set_up_advice(model.name_or_path or 'NAME', _rank_of(model))}")


def lacks_set_up(calls: Sequence[Call]) -> bool:
    return any(getattr(call.plan, "why", "").startswith(switch.OFF) for call in calls)


def set_up_advice(name: str, rank: int | None) -> str:
    command = f"cutekernels tune --model {shlex.quote(name)}{f' --lora {rank}' if rank else ''}"
    return f"{switch.OFF} for this model. To set this card up, run `{command}`"


def _in_background(compile_all: Callable[[], object]) -> None:
    def run() -> None:
        with contextlib.suppress(OSError):  # No process can be started.
            compile_all()

    threading.Thread(target=run, name="cutekernels: compiling", daemon=True).start()


def _arch_for_cutedsl(device: torch.device) -> Arch | None:
    arch = arch_of(device) if current.request.chain[0] == CUTEDSL else None
    return arch if arch and not backends.arch_refusal(CUTEDSL, arch) else None


def _keeps_to_itself(model: Module) -> bool:
    """Whether a twin could run only the libraries' code, and none that leads back to the model."""
    return not has_global_hooks() and all(
        has_a_librarys_forward(each) and not is_compiled(each) and not is_fsdp1(type(each))
        for each in model.modules()
    )


@isolated
def _foresee(
    model: Module, forward: previews.Forward, arch: Arch, autocast: torch.dtype | None
) -> list[Call]:
    with contextlib.suppress(Exception), torch.random.fork_rng([]):  # A model may need values.
        twin, name = previews.short_twin(model), str(arch)
        return previews.calls_of(twin, forward, name, autocast) + previews.calls_of_adamw(twin, name)
    return []


def _forward(
    trls: Function | None, run: Function, is_summed: bool, args: Any, kwargs: dict[str, Any], twin: Module
) -> object:
    """On text alone, since a model needs values to place its images."""
    text = {name: each for name, each in kwargs.items() if not name.startswith(_MEDIA)}
    args, text = tree_map_only(Tensor, on_meta, (args, text))
    if not (trls and text.get(trl.KEYWORD)):
        return twin(*args, **text)[0]
    with trl.summing(is_summed):
        outputs: Any = run(twin, types.MethodType(trls, twin), *args, **text)
    return outputs.log_probs


def _rank_of(model: Module) -> int | None:
    """Of its first LoRA adapter."""
    return next((each.shape[0] for name, each in model.named_parameters() if ".lora_A." in name), None)


@functools.cache
def _say_once(message: str) -> None:
    logging.getLogger("cutekernels").warning(message)
