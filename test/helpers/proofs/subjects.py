"""What is proved: a launch of each class of Blackwell's plans that has a cluster or a pipeline.

Each class comes from a case of the tests' table, cut down to the least that uses each stage a second time.
"""

import collections
import dataclasses

from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import EPILOGUE
from cutekernels.engines.cute.chunk.plan import ChunkPlan
from cutekernels.engines.cute.gemm.plan import GemmPlan
from cutekernels.engines.cute.gemm.problem import Problem
from cutekernels.engines.cute.gemm.switch import on_trial
from cutekernels.engines.cute.gemm.tile import ACCUMULATOR_STAGES, CTA_GROUP, TWO_CTA_COLUMNS
from cutekernels.engines.cute.row.plan import RowPlan
from cutekernels.engines.cute.thin.plan import BAND, ThinPlan
from cutekernels.engines.cute.window.plan import STEP, WindowPlan
from cutekernels.ops.delta_rule.operands import CHUNK
from cutekernels.testing.builds import representatives
from cutekernels.testing.table import cases_on
from proofs.calls import kernel_calls
from proofs.tables import SHORT_SAMPLES

BLACKWELL = Arch(10, 0)
_TILES = ACCUMULATOR_STAGES + 1
_ROUNDS = 3  # Of a row's sums, which alternate between two sets of slots.
_TOKEN_DIMS = {"rope": 2, "qk_norm": 2, "gated_delta_rule": 1}  # Other ops have them last but one.


def subjects():
    """The call of each, by a name such as `linear.activate-x256-thin_terms-stores`."""
    cases = cases_on(BLACKWELL)
    found = _gemms([case for case in cases if case.form("forward", str(BLACKWELL), is_on=True) == EPILOGUE])
    others = {}
    for case, new in representatives(cases, str(BLACKWELL)):
        for plan in (plan for plan, *_ in new if _is_staged(plan)):
            # A chunk kernel takes long, so each of its tiles gets only one set of optional operands.
            kind = (plan.key.kernel, plan.tile) if isinstance(plan, ChunkPlan) else _class(plan)
            others.setdefault(kind, (case, plan))
    found += [_smallest_call(*each) for each in others.values()]
    named, seen = {}, collections.Counter()
    for call in found:
        seen[name := _name(call.plans[0])] += 1
        named[name if seen[name] == 1 else f"{name}-{seen[name]}"] = call
    return named


def _smallest_call(case, plan):
    """Of the plan's class, which the case must have."""
    for smaller in _resized(case, plan):
        for call in kernel_calls(smaller, BLACKWELL):
            if _class(call.plans[0]) == _class(plan) and _goes_round(call):
                return call
    raise LookupError(f"no size of {case} takes {plan.key.kernel} round its stages: {plan}")


def _name(plan):
    flags = plan.traits._asdict() if hasattr(plan.traits, "_asdict") else {}
    words = [flag for flag, value in flags.items() if value is True]
    if isinstance(plan, GemmPlan):
        words = [f"x{plan.tile.n}", *(each for each in words if each != "clustered")]
    return "-".join([plan.key.kernel, *words])


def _gemms(cases):
    """Each epilogue on the usual tile, and then with an adapter's terms on the narrow one."""
    found = []
    for columns, has_thin_terms in zip(TWO_CTA_COLUMNS, (False, True), strict=True):
        with on_trial(columns):
            found += [
                _smallest_call(case, plan)
                for case, new in representatives(cases, str(BLACKWELL))
                for plan, *_ in new
                if isinstance(plan, GemmPlan) and plan.traits.thin_terms == has_thin_terms
            ]
    return found


def _is_staged(plan):
    if isinstance(plan, RowPlan):
        return plan.cluster > 1 or plan.tile.stages > 0
    return isinstance(plan, (ThinPlan, ChunkPlan, WindowPlan))


def _class(plan):
    return plan.key.kernel, plan.traits


def _least_rows(plan):
    match plan:
        case RowPlan() if plan.tile.resident:
            return max(plan.tile.stages, _ROUNDS - 1) * plan.tile.rows + 1
        case RowPlan():
            return 1 if plan.aligned or plan.tile.parts > 1 else 2  # Realigned neighbours share a granule.
        case ThinPlan():
            return plan.stages * BAND + 1
        case WindowPlan():
            return plan.tile.stages * STEP + 1
        case ChunkPlan():
            return plan.tile.stages * CHUNK + 1 + SHORT_SAMPLES if plan.tile.movers else CHUNK


def _goes_round(call):
    """These kinds may be given fewer rows than the case has."""
    match plan := call.plans[0]:
        case GemmPlan():
            problem = Problem.unpack(plan, call.values, call.addresses)
            return problem.tiles >= _TILES and problem.tiles * sum(problem.k_tiles) > plan.stages
        case RowPlan() if plan.tile.resident:
            clusters, _, rows, *_ = call.values
            return rows // clusters >= _least_rows(plan)
        case ThinPlan():
            _, bands, *_ = call.values
            return bands > plan.stages
    return True


def _resized(case, plan):
    """Smaller cases, which may have lost the plan's class. The best comes first."""
    if isinstance(plan, GemmPlan):  # It ends inside a tile on each side.
        hidden, rows = plan.tile_k * (plan.stages // _TILES + 1) - 8, plan.tile.m + 9
        tall = rows + (_TILES - 1) * CTA_GROUP * plan.tile.m
        if plan.inputs or plan.traits.thin_terms:  # The slowest. Only their accesses to global memory shrink.
            rows = BAND + 4
        shapes = (rows, _TILES * plan.width - 8), (tall, plan.width + 8)
    elif case.op.name == "group_norm":  # A row is a channel, a pixel or a sample.
        hidden, rows, (_, channels, *pixels) = case.hidden, _least_rows(plan), case.shape
        shapes = [(1, channels, rows)] if plan.tile.resident else []
        shapes += [(samples, channels, *pixels) for samples in (1, 2, rows)]
    else:
        dim, hidden = _TOKEN_DIMS.get(case.op.name, len(case.shape) - 2), case.hidden
        before, after = [1] * dim, [*[1] * (len(case.shape) - dim - 2), case.shape[-1]]
        shapes = [(*before, _least_rows(plan) + more, *after) for more in (0, 1)]
    if isinstance(plan, ChunkPlan):  # One block for each sample of a scan. Others take heads through stages.
        scan = {"heads": 1, "value_size": plan.tile.workers * BAND}
        options = scan if plan.tile.movers else {"heads": 2, "value_size": 64}
        case = dataclasses.replace(case, options={**case.options, **options})
    for shape in shapes:
        sizes = {case.shape[-1]: shape[-1], case.hidden: hidden}
        others = {name: tuple(sizes.get(size, size) for size in each) for name, each in case.shapes.items()}
        smaller = dataclasses.replace(case, shape=shape, hidden=hidden, shapes=others)
        if "chunk_size" not in case.options:
            yield smaller
        else:  # Some kernels serve only a batch of several chunks.
            smaller = dataclasses.replace(smaller, options={**case.options, "chunk_size": shape[-2]})
            yield smaller
            yield dataclasses.replace(smaller, shape=(*shape[:-2], 2 * shape[-2], shape[-1]))
