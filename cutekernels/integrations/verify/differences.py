"""How far the patched pass is from the stock one, and how far it may be."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cutekernels.integrations.verify.passes import Results

_SMALLEST_BOUND = 1e-4  # The kernels' fp32 functions are accurate to a few units in the last place.
_SMALLEST_SCALED_BOUND = 2**-4  # An 8-bit weight's error is the same for all tokens, and dither's is not.
_FEW = 32


class Difference(NamedTuple):
    """Between the patched and the stock model, relative to the stock value's norm."""

    name: str  # "loss", a parameter's, or a module's with "input" or "output".
    error: float
    bound: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.bound


class Error(NamedTuple):
    """Both are relative to the stock value's norm."""

    whole: float
    scale: float  # The part that lies along the stock value. Noise has little there.


def errors(found: Results, wanted: Results) -> dict[str, Error]:
    ours, theirs = _by_name(found), _by_name(wanted)
    return {name: _error(ours.get(name), theirs.get(name)) for name in theirs | ours}


def _by_name(results: Results) -> dict[str, Tensor]:
    return {"loss": results.loss} | results.gradients | results.activations


def _error(found: Tensor | None, wanted: Tensor | None) -> Error:
    """An absent gradient counts as zero."""
    truth = torch.zeros(()) if wanted is None else wanted.float()
    difference = (0 if found is None else found.float()) - truth
    size, error = (float(torch.linalg.vector_norm(each, dtype=torch.float64)) for each in (truth, difference))
    if not (size > 0 and math.isfinite(error)):
        return Error(0.0, 0.0) if error == 0 else Error(math.inf, math.inf)
    return Error(error / size, abs(float((difference / size * (truth / size)).sum())))


def differences_of(
    found: Results, wanted: Results, noise: Sequence[Mapping[str, Error]], eps: float, is_scaled: bool
) -> dict[str, Difference]:
    """The bounds come from how far a rounding moves each of the stock model's own results."""
    tensors, differences, eps = _by_name(wanted), {}, max(eps, _SMALLEST_BOUND)
    finite = [{name: error.whole for name, error in each.items() if error.whole < math.inf} for each in noise]
    levels = {name: max(each.get(name, 0.0) for each in finite) for name in noise[0]}
    alike: dict[str, float] = {}  # The most for a name in any layer. Few numbers show their own noise badly.
    for name, level in levels.items():
        alike[_any_layer(name)] = max(level, alike.get(_any_layer(name), 0.0))
    for name, error in errors(found, wanted).items():
        count = tensors[name].numel() if name in tensors else 1
        level = alike.get(_any_layer(name), 0.0) if count <= _FEW else levels.get(name, 0.0)
        bound = (eps / 8 if name == "loss" else eps) + (2 + 8 / math.sqrt(count or 1)) * level
        if is_scaled and name != "loss":
            bound = max(bound, _SMALLEST_SCALED_BOUND)
        whole, scale = Difference(name, error.whole, bound), Difference(name, error.scale, eps + bound / 2)
        differences[name] = scale if whole.agrees and not scale.agrees and count > _FEW else whole
    return differences


def _any_layer(name: str) -> str:
    return re.sub(r"\d+", "", name)


def why_inconclusive(stock: Results) -> str | None:
    """Why agreement with this pass would show nothing."""
    if not stock.loss.isfinite().all():
        return (
            f"the stock model's own loss is {stock.loss.item()}. Does the batch have a label to learn from?"
        )
    if name := next((name for name, each in stock.gradients.items() if not each.isfinite().all()), None):
        return f"the stock model's own gradient of {name} is not finite."
    if not any(each.any() for each in stock.gradients.values()):
        return "no parameter gets a gradient other than zero from this loss, so there is none to compare."
    return None
