"""GroupNorm in PyTorch: the `torch` backend, and the specification of the kernels."""

from torch import Tensor

from cutekernels.engines.reference import Formula, standardised, standardised_gradient, widen
from cutekernels.ops.group_norm.operands import GroupOptions, positions


def _by_channel(tensor: Tensor, like: Tensor) -> Tensor:
    return widen(tensor, like.dtype).view(*tensor.shape[:2], positions(tensor))


def _by_group(channels: Tensor, options: GroupOptions) -> Tensor:
    return channels.unflatten(1, (options.num_groups, channels.shape[1] // options.num_groups)).flatten(2)


@Formula
def forward(
    options: GroupOptions,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    y: Tensor,
    centre: Tensor,
    rstd: Tensor,
) -> None:
    channels = _by_channel(x, centre)
    groups = _by_group(channels, options)
    normed, scale = standardised(groups, options.eps)
    _by_group(centre[..., None], options).copy_(groups.mean(-1, keepdim=True))
    _by_group(rstd[..., None], options).copy_(scale)
    result = normed.view_as(channels)
    if weight is not None:
        result = result * weight[:, None]
    y.copy_((result if bias is None else result + bias[:, None]).view_as(y))


@Formula
def backward(
    options: GroupOptions,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centre: Tensor,
    rstd: Tensor,
    dy: Tensor,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
) -> None:
    upstream = _by_channel(dy, centre)
    normed, scale = standardised(_by_group(_by_channel(x, centre), options), options.eps)
    if dweight is not None:
        dweight.copy_((upstream * normed.view_as(upstream)).sum(2).sum(0))
    if dbias is not None:
        dbias.copy_(upstream.sum(2).sum(0))
    if dx is not None:
        dnormed = _by_group(upstream if weight is None else upstream * weight[:, None], options)
        dx.copy_(standardised_gradient(normed, scale, dnormed).view_as(dx))
