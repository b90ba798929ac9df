"""The calls of a model's training step, for `compile --model` and `tune --model`."""

import argparse
import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch

import cutekernels as ck
from cutekernels.cli import models
from cutekernels.cli.arguments import OPS_BY_NAME, Recipe
from cutekernels.cli.reports import CommandError
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.records import Call
from cutekernels.integrations.hf import previews, trl
from cutekernels.testing import table

_USUAL_BATCH = 4, 2048
_ONE_CHUNK = 1024  # A head has other kernels for so few tokens.
_DROPOUT = 0.05  # Any rate above 0 has the same kernels.
# What TRL's trainers ask of the head beside the log-probabilities, and whether their loss is a plain sum.
_TRLS_HEADS = {
    "SFT": (("entropy", "is_top1"), True),
    "DPO": (("entropy", "mean_logits", "is_top1"), False),
    "KTO": (("entropy", "mean_logits"), False),
    "GRPO": (("entropy",), False),
}
_LAST_MATMULS = "linear.output", "linears.output", "gated_mlp.down", "moe_mlp.down"


class ModelStep:
    """Under bf16 autocast, as a trainer runs it: with and without padding, and with each kind of head."""

    def __init__(self, args: argparse.Namespace) -> None:
        config, dtype, shape = models.read_arguments(args, _USUAL_BATCH)
        self._batch, self._rank = models.random_batch(config, shape, "meta"), args.lora
        self._autocast = torch.float16 if dtype == torch.float16 else torch.bfloat16
        short = models.shortened(config)
        build = functools.partial(models.build, short, dtype, "meta", args.trust_remote_code)
        self._twins = [_twin_of(models.with_lora(build(), args.lora) if args.lora else build())]
        if args.lora:
            with contextlib.suppress(CommandError):  # PEFT has no dropout for experts.
                self._twins.append(_twin_of(models.with_lora(build(), args.lora, _DROPOUT)))

    def calls(self, arch: Arch) -> list[Call]:
        padded = self._batch | {"attention_mask": self._batch["input_ids"]}
        passes = [functools.partial(_with_own_loss, batch) for batch in (padded, self._batch)]
        heads = [functools.partial(_with_trls_head, padded, *each) for each in _TRLS_HEADS.values()]
        runs = [*itertools.product(self._twins, passes), *itertools.product(self._twins[:1], heads)]
        with ck.use_backend(CUTEDSL), models.running():
            found = [previews.calls_of(twin, each, str(arch), self._autocast) for twin, each in runs]
            return [*itertools.chain(*found, previews.calls_of_adamw(self._twins[0], str(arch)))]

    def recipes(self, calls: Sequence[Call]) -> list[Recipe]:
        """Typical calls of the public ops, at the sizes that these have."""
        found = [*filter(None, map(self._recipe_for, calls))]
        heads = (each for each in found if OPS_BY_NAME[each.op].is_fused_linear)
        found += [each._replace(shape=(_ONE_CHUNK, *each.shape[1:])) for each in heads]
        return [*{repr(each): each for each in found}.values()]

    def _recipe_for(self, call: Call) -> Recipe | None:
        """A pass of several kernels is told by one of them."""
        op, tokens = OPS_BY_NAME.get(call.op.partition(".")[0]), self._batch["input_ids"].numel()
        (first, *others), dtype = call.shapes, call.dtypes[0]
        if op is None or op.is_attention or call.phase != "forward":
            return None
        if op.is_fused_linear:
            classes, hidden = self._twins[0].get_output_embeddings().weight.shape
            return Recipe(op.name, (tokens, hidden, classes), self._autocast, {})
        if call.op in _LAST_MATMULS:
            experts, inner = others[0][:-2], first[-1]
            outer = math.prod(others[0][-2:]) // inner  # The weight may be shown transposed.
            options: dict[str, object] = {"rank": self._rank} if self._rank else {}
            options |= {"experts": experts[0], "k": max(first[0] // tokens, 1)} if experts else {}
            sizes = (outer, inner) if op.name.endswith("mlp") else (inner, outer)
            return Recipe(op.name, (tokens, *sizes), self._autocast, options)
        if op in (table.ROPE, table.QK_NORM):
            return Recipe(op.name, (1, round(math.prod(first[:-1]) / tokens), tokens, first[-1]), dtype, {})
        if call.op in ("causal_conv1d", "gated_delta_rule.solve"):
            return Recipe(op.name, (1, tokens, *first[2:]), dtype, {})
        return Recipe(op.name, (tokens, *first[2:-1], first[-1]), dtype, {}) if call.op == op.name else None


def _twin_of(model: Any) -> Any:
    with ck.use_backend(CUTEDSL), warnings.catch_warnings(action="ignore"):
        ck.patch(model)
    return previews.short_twin(model)


def _with_own_loss(batch: dict[str, Any], twin: Any) -> object:
    return twin(**batch)[0]


def _with_trls_head(batch: dict[str, Any], outputs: tuple[str, ...], is_summed: bool, twin: Any) -> object:
    hidden = twin.base_model(**{name: each for name, each in batch.items() if name != "labels"})[0]
    head, config = twin.get_output_embeddings(), twin.config.get_text_config()
    return trl.log_probabilities(
        hidden.flatten(0, 1),
        head.weight,
        batch["labels"].flatten(),
        head.bias,
        is_summed=is_summed,
        chunk_size=None,
        temperature=1.0,
        softcap=getattr(config, "final_logit_softcapping", None),
        logit_scale=1.0,
        outputs=outputs,
    ).logprob
