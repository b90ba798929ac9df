"""`check --model`: `verify` on a model's first layers, with random weights."""

import argparse
import warnings
from typing import TYPE_CHECKING

import torch

import cutekernels as ck
from cutekernels.cli import models
from cutekernels.cli.arguments import UsageError
from cutekernels.cli.reports import CommandError, Outcome, current_card, device

if TYPE_CHECKING:
    from cutekernels.cli.models import PreTrainedConfig

_BYTES_FOR_EACH = 2.5  # Of memory for each byte of the weights: they, their gradients, and room to work.


def check_model(
    args: argparse.Namespace,
    whole: "PreTrainedConfig",
    dtype: torch.dtype,
    shape: tuple[int, ...],
    caveat: str,
) -> Outcome:
    if not args.check_grad:
        raise UsageError("argument --no-check-grad: cannot be given with --model")
    config = models.shortened(whole)
    _require_memory(models.build(config, dtype, "meta", args.trust_remote_code))
    with torch.random.fork_rng(), ck.use_backend(args.backend), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        model = models.build(config, dtype, device(), args.trust_remote_code)
        report = ck.patch(model)
        with models.running():
            result = ck.verify(model, models.random_batch(config, shape, device()))
    kernels = [call for call in result.calls if not call.is_product]
    native = sum(not call.fallbacks for call in kernels)
    card = current_card()
    outcome = "passed" if result.passed else "failed"
    verdict = (
        f"{args.backend} on {card.name if card else 'the CPU'}: the patched model {outcome}, "
        f"and {native} of its {len(kernels)} calls were native{caveat}"
    )
    differences = result.loss, *result.gradients, *result.activations
    facts = {
        "backend": args.backend,
        "patch": models.facts_of(report),
        "differences": [_finite(each._asdict()) for each in differences],
        "missing": [each._asdict() for each in result.missing],
        "fallbacks": {name: [each._asdict() for each in found] for name, found in result.fallbacks.items()},
    }
    return Outcome(result.passed and native > 0, verdict, facts, [report, "", result, ""])


def _require_memory(model: torch.nn.Module) -> None:
    needed = _BYTES_FOR_EACH * sum(parameter.nbytes for parameter in model.parameters())
    if torch.cuda.is_available() and needed > (free := torch.cuda.mem_get_info()[0]):
        raise CommandError(
            f"its first layers need {needed / 2**30:.0f} GiB, and the GPU has {free / 2**30:.0f} free"
        )


def _finite(fields: dict[str, object]) -> dict[str, object]:
    """JSON has no infinity."""
    return {name: None if value == float("inf") else value for name, value in fields.items()}
