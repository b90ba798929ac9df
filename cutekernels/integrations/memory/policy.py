"""The values of `patch(memory=...)`."""

import collections
import math
import numbers
from collections.abc import Collection

import torch
from torch import Tensor

from cutekernels.core.sharded import is_sharded

Policy = str | float  # AUTO, STOCK, LEAST, or a limit in GiB.

AUTO, STOCK, LEAST = NAMES = "auto", "stock", "least"
GIB = 2**30
SMALL_CHUNK = 512  # Tokens whose logits the head holds at once, where memory is short.
_LARGEST_LIMIT = 1000  # Any more was meant in MiB or in bytes.
_ROOM_FOR_USUAL_CHUNKS = 8 * GIB
_TRAINED_COPIES = 4  # The weight, its gradient, and Adam's two moments.


def check_policy(value: object) -> Policy:
    """As for any part, True and None turn it on, and False off."""
    if value is None or isinstance(value, bool):
        return STOCK if value is False else AUTO
    if isinstance(value, str) and value in NAMES:
        return value
    if not isinstance(value, numbers.Real):
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"memory must be 'auto', 'stock', 'least' or a number of GiB, such as 24; got {value!r}")
    if not 0 < value <= _LARGEST_LIMIT:  # type: ignore[operator]
        raise ValueError(f"memory is in GiB, and must be above 0 and at most {_LARGEST_LIMIT}; got {value}")
    return float(value)


def limit_of(policy: Policy) -> int | None:
    """In bytes."""
    return None if isinstance(policy, str) else math.ceil(policy * GIB)


def saves_memory(policy: Policy) -> bool:
    """Whether it may take less than the user's own setting would."""
    return policy not in (AUTO, STOCK)


def check_limit(policy: Policy, weights: Collection[Tensor]) -> None:
    limit, held = limit_of(policy), _most_on_a_card(weights, trained_copies=1)
    if limit is not None and limit < held:
        raise ValueError(
            f"memory={policy:g} cannot be met: the weights alone take {held / GIB:.2f} GiB. "
            "`cutekernels explain --model NAME --shape BxT` estimates the least for a batch."
        )


def head_chunk_size(policy: Policy, weights: Collection[Tensor]) -> int | None:
    """It is fixed for the run, since a reference pass must round as its policy's does."""
    if (limit := limit_of(policy)) is None:
        return SMALL_CHUNK if policy == LEAST else None
    return SMALL_CHUNK if limit - _most_on_a_card(weights, _TRAINED_COPIES) < _ROOM_FOR_USUAL_CHUNKS else None


def size_of(tensor: Tensor) -> int:
    """The bytes of this rank's part. A tensor that is made of others, as torchao's are, takes theirs."""
    if is_sharded(tensor):
        return size_of(tensor.to_local())  # type: ignore[attr-defined]
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return sum(size_of(getattr(tensor, name)) for name in flatten()[0])
    return tensor.numel() * tensor.itemsize


def _most_on_a_card(weights: Collection[Tensor], trained_copies: int) -> int:
    """Weights that are still on the host count only as room that will be taken."""
    sizes = collections.Counter[torch.device]()
    for each in weights:
        if each.is_cuda or trained_copies > 1:
            sizes[each.device] += size_of(each) * (trained_copies if each.requires_grad else 1)
    return max(sizes.values(), default=0)
