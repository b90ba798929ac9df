"""The census of one model type."""

import warnings
from typing import Any

import torch

import cutekernels as ck
from bench.census.small import small_model
from bench.stored import ModelType
from cutekernels._terminal import first_line
from cutekernels.cli import models

PARTS = ("loss", "norm", "mlp", "rope", "experts", "attention", "unpad")
_WHERE_THEY_APPLY: dict[str, Any] = dict.fromkeys(PARTS)
FUSED = "fused_linear_cross_entropy"


def count(model_type: str, device: str = "cpu", dtype: torch.dtype = torch.float32) -> ModelType:
    """A type that cannot be trained small is only patched, at its default size on the meta device."""
    import transformers

    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        try:
            model = small_model(model_type, dtype, device)
            batch = models.random_batch(model.config, (2, 32), device)
            model(**batch).loss.backward()
        except Exception as small:  # The stock model's failure, which is no finding about the patch.
            try:
                model = models.build(transformers.AutoConfig.for_model(model_type), dtype, "meta")
            except Exception as whole:
                return {"type": model_type, "outcome": "not built", "problem": _cause(whole)}
            return _facts(model_type, ck.patch(model, **_WHERE_THEY_APPLY)) | {
                "outcome": "not run",
                "problem": _cause(small),
            }
        report = ck.patch(model, **_WHERE_THEY_APPLY)
        if not report.applied:
            return _facts(model_type, report) | {"outcome": "not patched"}
        unpads, passes = any(each.part == "unpad" for each in report.applied), ck.summary().tokens.passes
        result = ck.verify(model, _padded(batch) if unpads else batch)
    facts = _facts(model_type, report) | {"ops": sorted({call.op.partition(".")[0] for call in result.calls})}
    if not result.passed:
        return facts | {"outcome": "FAILED", "problem": str(result)}
    if unpads and ck.summary().tokens.passes == passes:
        return facts | {"outcome": "FAILED", "problem": f"it was not unpadded\n{result}"}
    return facts | {"outcome": "verified"}


def _padded(batch: dict[str, Any]) -> dict[str, Any]:
    """One row is padded on the left and one on the right, and a third shares a prefix with that."""
    tokens = batch["input_ids"][[0, 1, 1]]
    tokens[2, 12:] = tokens[0, 12:]
    mask = torch.ones_like(tokens)
    mask[0, :5] = mask[1, 21:] = 0
    labels = tokens.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    return batch | {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def _cause(error: Exception) -> str:
    return first_line(error.__cause__ if isinstance(error.__cause__, Exception) else error)


def _facts(model_type: str, report: ck.PatchReport) -> ModelType:
    def state(part: str) -> str:
        applied = any(
            each.part == part and (part != "loss" or each.effect == FUSED) for each in report.applied
        )
        skipped = any(each.part == part for each in report.skipped)
        return {(True, False): "yes", (True, True): "some", (False, True): "no"}.get((applied, skipped), "-")

    skips = dict.fromkeys(f"{each.kind}: {each.reason}" for each in report.skipped)
    return {"type": model_type, "parts": {part: state(part) for part in PARTS}, "skipped": list(skips)}
