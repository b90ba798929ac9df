"""Runs a Gated DeltaNet layer on our ops, in a pass with no cache."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from cutekernels._compat import submodules, weight_and_bias
from cutekernels.core.precision import PRECISIONS, fits
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.engines.blas import ALIGNMENT
from cutekernels.integrations.fusions.children import Child, Omission, children_of
from cutekernels.integrations.fusions.projection_rules import lora_promise, why_unscaled
from cutekernels.integrations.fusions.projections import Site, alone, project, project_one
from cutekernels.integrations.hf import adapters
from cutekernels.integrations.hf.delta_nets import CACHED, PART, DeltaNet, LayerCall, prove_delta_net
from cutekernels.integrations.hf.masks import Mask
from cutekernels.integrations.rewrite import rejection
from cutekernels.integrations.rewrite.subclasses import Change, NewForward, Promise
from cutekernels.ops.convolution import causal_conv1d
from cutekernels.ops.delta_gates import delta_gates
from cutekernels.ops.delta_rule import gated_delta_rule, joined_delta_rule
from cutekernels.ops.gated_norm import gated_rms_norm

_OPS = "causal_conv1d", "gated_delta_rule", "gated_rms_norm"
_CHOICES = "projections", "lora", *PRECISIONS  # Of the other parts, which act on its projections.


class _Group(NamedTuple):
    """Projections that go into one op."""

    names: tuple[str, ...]
    site: Site


@dataclasses.dataclass(frozen=True, eq=False)
class LinearAttention(NewForward):
    names = (PART,)

    _: dataclasses.KW_ONLY
    proof: DeltaNet
    inputs: tuple[_Group, ...]
    output: Site
    fused: frozenset[str]  # The projections that it hands to a fusion.

    @classmethod
    def revived(cls, module: Module, stock: type[Module], name: str) -> Change:
        return find_change(module, prove_delta_net(module), name.split("+"))[0]

    def run(self, module: Any, stock: type[Module], args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        given = self.proof.named(args, kwargs)
        call = self.proof.problem_of(module) or self.proof.read_call(module, given)
        if isinstance(call, str):
            return self._on_stock(module, stock, args, kwargs, call, {})
        (x, mask, _), children, parts = call, submodules(module), self.proof.style.parts
        if mask is not None and not isinstance(mask, Mask):
            x = (x * mask[:, :, None]).to(x.dtype)
        projected = self._project(children, x)
        try:
            y = self._mix(module, call, projected)
        except (TypeError, ValueError) as error:
            made = dict(zip(parts.inputs, projected, strict=True))
            return self._on_stock(module, stock, args, kwargs, rejection(error), made)
        return project_one(children[parts.output], y, self.output)

    def _on_stock(
        self,
        module: Module,
        stock: type[Module],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        reason: str,
        made: dict[str, Tensor],
    ) -> object:
        """`made` has the results of the projections that have run, and must not run again."""
        if reason != CACHED or torch.is_grad_enabled():
            lose_fusion(PART, reason, warns=reason != CACHED or module.training)
        given = self.proof.named(args, kwargs)
        if (mask := next((each for each in given.values() if isinstance(each, Mask)), None)) is None:
            return stock.forward(_with_results(module, made), *args, **kwargs)
        packing = mask.route.packing
        module = _with_results(module, {name: packing.unpack(each) for name, each in made.items()})
        padded = packing.unpack(given[self.proof.parameters[0]])
        return packing.pack(stock.forward(module, **self.proof.with_inputs(given, padded, mask.stock)))

    def _mix(self, module: Module, call: LayerCall, projected: list[Tensor]) -> Tensor:
        """What the output projection is given."""
        (x, mask, cu_seqlens), style, rows = call, self.proof.style, None
        if isinstance(mask, Mask):  # The layers hold the packed row.
            rows = cu_seqlens = mask.route.packing.rows_on(x.device)
        children = submodules(module)
        (taps, bias), norm = weight_and_bias(children[style.parts.convolution]), children[style.parts.norm]
        *inputs, gate, b, a = style.operands(projected)
        convolve = functools.partial(causal_conv1d, activation="silu", cu_seqlens=rows)
        log_decay, beta = delta_gates(a, b, getattr(module, style.a_log), getattr(module, style.dt_bias))
        gates = log_decay, beta if style.largest_beta == 1 else beta * style.largest_beta
        if len(inputs) == 1:
            qkv = convolve(inputs[0], taps.squeeze(1), bias)
            y = joined_delta_rule(
                qkv, *gates, key_heads=style.key_heads, key_size=style.key_size, cu_seqlens=cu_seqlens
            )
        else:  # To join them would take a copy.
            biases = [None] * len(inputs) if bias is None else bias.split(style.widths)
            query, key, value = map(convolve, inputs, taps.squeeze(1).split(style.widths), biases)
            query, key = (each.unflatten(2, (style.key_heads, style.key_size)) for each in (query, key))
            value = value.unflatten(2, (style.heads, style.value_size))
            y = gated_delta_rule(query, key, value, *gates, normalize_qk=True, cu_seqlens=cu_seqlens)
        y = gated_rms_norm(y, gate.view_as(y), norm.weight, getattr(norm, style.eps), activation=style.gate)
        return y.flatten(2)

    def _project(self, children: dict[str, Module], x: Tensor) -> list[Tensor]:
        """Those that cannot be made together are called in the stock code's order."""
        made: dict[str, Tensor] = {}
        for names, site in self.inputs:
            made.update(zip(names, project([children[name] for name in names], x, site), strict=False))
        sites = {name: site for names, site in self.inputs for name in names}
        order = self.proof.style.parts.inputs
        return [made[name] if name in made else alone(children[name], x, sites[name]) for name in order]


def _with_results(module: Module, made: dict[str, Tensor]) -> Module:
    """A view of the layer in which these projections only hand over their results."""
    if not made:
        return module
    view = object.__new__(type(module))
    vars(view).update(vars(module) | {name: lambda x, y=y: y for name, y in made.items()})
    return view


def find_change(
    module: Module, proof: DeltaNet, asked: Collection[str]
) -> tuple[LinearAttention, list[Omission]]:
    """With what the parts that are `asked` for leave alone.

    The gates' projections keep 16 bits. They get an op of their own if they would slow the wide ones.
    """
    style, precision = proof.style, next((each for each in PRECISIONS if each in asked), None)
    children = {
        each.name: each for each in children_of(module, lambda child: False, asked).all if each.projects
    }
    bases: dict[str, Any] = {name: adapters.base_of(module.get_submodule(name)) for name in children}
    for name in children.keys() - {*style.narrow} if precision else ():
        is_fit = children[name].gives_weight and fits(adapters.weight_like(bases[name]))
        children[name] = children[name]._replace(precision=precision, fits=is_fit)
    wide = tuple(name for name in style.parts.inputs if name not in style.narrow)
    are_apart = precision or any(bases[name].out_features % ALIGNMENT for name in style.narrow)
    groups = (wide, (*style.narrow,)) if are_apart else (style.parts.inputs,)

    def site_for(names: tuple[str, ...], joins_plain: bool) -> Site:
        reported = frozenset(filter(None, (children[name].problem for name in names)))
        scaled = children[names[0]].precision
        return Site("lora" in asked, joins_plain or bool(scaled), reported, scaled)

    found = [*_outcomes(children, groups, style.parts.output, "projections" in asked)]
    if obstacle := proof.obstacle_in(module):
        found.append(Omission(PART, "", obstacle))
    own = (Promise(PART, op, False) for op in _OPS)
    promises = (
        each._replace(obstacle=obstacle or each.obstacle)
        for each in (*own, *found)
        if isinstance(each, Promise)
    )
    change = LinearAttention(
        "+".join([PART, *(each for each in _CHOICES if each in asked)]),
        tuple(dict.fromkeys(promises)),
        proof=proof,
        inputs=tuple(_Group(names, site_for(names, "projections" in asked)) for names in groups),
        output=site_for((style.parts.output,), False),
        fused=frozenset(children),
    )
    return change, [each for each in found if isinstance(each, Omission)]


def _outcomes(
    children: dict[str, Child], groups: Collection[tuple[str, ...]], output: str, joins_plain: bool
) -> Iterator[Promise | Omission]:
    """Of the other parts."""
    for members in ([children[name] for name in names] for names in groups):
        op, problems = "linears" if len(members) > 1 else "linear", [each for each in members if each.problem]
        if joins_plain and all(each.gives_weight for each in members):
            yield Promise("projections", op, False, problems[0].problem if problems else None)
        yield from (Omission("projections", each.name, str(each.problem)) for each in problems)
        yield from lora_promise(members, "linear" if problems else op)
    yield from lora_promise([children[output]], "linear")
    for child in (each for each in children.values() if each.precision):
        yield Promise("precision", str(child.precision), False, child.problem)
        if reason := why_unscaled(child, frozenset(children)):
            yield Omission("precision", child.name, reason)
