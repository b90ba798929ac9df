"""Compiles each kernel for each architecture with no GPU, and reads its machine code."""

import functools
import importlib.util
import pkgutil
import re

import pytest
import torch
from barriers import divergent_barriers

import cutekernels as ck
from bench.budget import row_function
from bench.machine_code import machine_codes, tool
from cutekernels import ops
from cutekernels._compiling import launches_in
from cutekernels.core.operands import Role
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.backends import arch_refusal
from cutekernels.engines.cute.cast.plan import CastPlan
from cutekernels.engines.cute.chunk.plan import ChunkPlan
from cutekernels.engines.cute.element.plan import ElementPlan
from cutekernels.engines.cute.gemm.kernel import GemmKernel
from cutekernels.engines.cute.gemm.plan import GemmPlan, Grouping
from cutekernels.engines.cute.gemm.tile import THREADS, WARPGROUP
from cutekernels.engines.cute.kernel import KERNELS
from cutekernels.engines.cute.lists.plan import ListPlan
from cutekernels.engines.cute.row.plan import RowPlan
from cutekernels.engines.cute.thin.plan import ThinPlan
from cutekernels.engines.cute.window.plan import WindowPlan
from cutekernels.testing.builds import launches, representatives
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.table import (
    FUSED_ADD_RMS_NORM,
    GATED_DELTA_RULE,
    GROUP_NORM,
    LAYER_NORM,
    LAYER_OPS,
    MOE_MLP,
    OPS,
    QK_NORM,
    RMS_NORM,
    ROPE,
    SOFTMAX,
    cases_on,
)
from cutekernels.testing.table.experts import GPT_OSS, NO_BIASES, TRANSPOSED
from cutekernels.testing.table.loss_ops import (
    CROSS_ENTROPY,
    FUSED_LINEAR_CROSS_ENTROPY,
    FUSED_LINEAR_JSD,
    FUSED_LINEAR_LOGPROB,
    JSD,
    KL_DIV,
    LOGPROB,
)
from cutekernels.testing.table.projections import GATED_MLP, GATES

pytestmark = pytest.mark.compiler

READ = ("sm_90", "sm_100", "sm_103", "sm_120")  # Their machine code is read.
case = functools.partial(Case, path=NATIVE)
LOGPROB_FOR_TRL = FUSED_LINEAR_LOGPROB.case(
    32,
    151936,
    dtypes={"bias": None},
    options={"return_entropy": False, "outputs": ("entropy", "is_top1", "mean_logits", "log_sum_sq_probs")},
)
# Plans at the widths of real models, where registers are tightest.
LARGE_PLANS = [
    *(op.case(32, 4096 + 128) for op in OPS),
    RMS_NORM.case(32, 50257),
    *(
        case(GATED_DELTA_RULE, (1, 200, 16, 128), options={"heads": heads, "lengths": (70, 130)})
        for heads in (16, 32)
    ),
    FUSED_LINEAR_JSD.case(32, 128256, options={"chunk_size": 16}),
    case(GROUP_NORM, (4, 512, 16, 16), views={"x": "channels-last"}),
    case(GROUP_NORM, (4, 1280, 16, 16), views={"x": "channels-last"}),
    *(case(GROUP_NORM, (4, 320, side, side), options={"num_groups": 32}) for side in (64, 96, 128)),
    *(op.case(32, width) for op in (FUSED_ADD_RMS_NORM, LAYER_NORM) for width in (2430, 5120, 24000)),
    *(op.case(32, 4099 + 128) for op in (*LAYER_OPS, CROSS_ENTROPY, KL_DIV, JSD)),
    *(op.case(32, 65535, dtype=torch.float32) for op in (*LAYER_OPS, LOGPROB)),
    *(
        FUSED_LINEAR_CROSS_ENTROPY.case(32, width, dtypes={"bias": None})
        for width in (50257, 128256, 151936, 262144)
    ),
    FUSED_LINEAR_JSD.case(32, 151936),
    LOGPROB_FOR_TRL,
    FUSED_LINEAR_CROSS_ENTROPY.case(32, 256000, dtypes={"bias": None}, options={"softcap": 30.0}),
    *(
        GATED_MLP.case(32, 14336, hidden=4096, options={"activation": each})
        for each in ("silu", "gelu_tanh", *GATES)
    ),
    MOE_MLP.case(32, 768, hidden=2048, options={"experts": 128, "k": 8}, dtypes=NO_BIASES),
    MOE_MLP.case(32, 14336, hidden=4096, dtypes=NO_BIASES),  # A block loads its one row's numbers unguarded.
    *(
        MOE_MLP.case(32, 2880, hidden=2880, dtype=dtype, options={"k": 4} | GPT_OSS, views=TRANSPOSED)
        for dtype in (torch.bfloat16, torch.float16)
    ),
    FUSED_LINEAR_CROSS_ENTROPY.case(
        32,
        128256,
        shapes={"ce_weight": (128256,)},
        options={"label_smoothing": 0.1, "lse_square_scale": 1e-4, "softcap": 30.0, "return_metrics": True},
    ),
    *(op.case(32, width) for op in (RMS_NORM, FUSED_ADD_RMS_NORM, LAYER_NORM) for width in (128, 65536)),
    *(SOFTMAX.case(32, width) for width in (32768, 131072, 262144)),
    case(
        QK_NORM,
        (2, 8, 16, 80),
        shapes={"cos": (16, 32), "sin": (16, 32)},
        dtypes=dict.fromkeys(ROPE.tables, torch.float32),
    ),
    case(ROPE, (2, 8, 16, 128), options={"interleaved": True}),
    case(RMS_NORM, (64, 5120), dtype=torch.float16, masked=True, options={"casting_mode": "llama"}),
    case(RMS_NORM, (4, 16, 8192), views={"x": "sliced", "weight": "one-in"}),
    case(FUSED_ADD_RMS_NORM, (64, 8192), views={"x": "one-in"}),
    case(FUSED_ADD_RMS_NORM, (64, 8192), dtypes={"residual": torch.float32, "weight": torch.float32}),
]


FAMILIES = [
    each.name
    for each in pkgutil.iter_modules(ops.__path__)
    if each.name != "attention"  # Its kernels are a library's.
    and importlib.util.find_spec(f"{ops.__name__}.{each.name}.nvidia_cutedsl")
]
HOPPERS_OWN = ("linear", "linear_loss")  # Their kernels are the epilogue form's.


def class_of(launch):
    return launch[0].key.kernel, launch[0].traits


@functools.cache
def to_build(name):
    """The large plans, and a launch for each class (on sm_90, each row kernel) that they leave out."""
    large = {repr(launch): launch for case in LARGE_PLANS for launch in launches(case, name)}.values()
    # Only a persistent grid has a budget of registers that cannot give way.
    tight = [launch for launch in large if getattr(launch[0].traits, "persistent", True)]
    chosen = {"sm_100": list(large), "sm_103": []}.get(name, tight)

    def kind(launch):
        return (
            launch[0].key.kernel if name == "sm_90" and isinstance(launch[0], RowPlan) else class_of(launch)
        )

    covered = set(map(kind, chosen))
    return chosen + list(
        {kind(launch): launch for launch in reversed(classes(name)) if kind(launch) not in covered}.values()
    )


@functools.cache
def classes(name):
    """A launch of each class of plan. sm_103 has the plans of sm_100, as ops/test_plan.py asserts."""
    if name == "sm_103":
        return classes("sm_100")
    tabled = [launch for _, new in representatives(cases_on(Arch.parse(name)), name) for launch in new]
    return tabled + optimizer_launches(name)


def optimizer_launches(name):
    def step():
        for compensated in (False, True):
            weights = [
                torch.empty(9, dtype=each, device="meta")
                for each in (torch.float32, torch.bfloat16, torch.float16)
            ]
            for each in weights:
                each.grad = torch.empty_like(each)
            ck.optim.AdamW(weights, max_grad_norm=1.0, compensated=compensated).step()

    with ck.use_backend("nvidia-cutedsl"):
        return launches_in(ck.explain(step, arch=name))


def check_any_build(plans, code, arch):
    assert f".target {arch.target}" in code.ptx
    assert code.target == str(arch)
    assert code.functions
    assert not divergent_barriers(code.ptx), plans
    for function in code.functions:
        opcodes = " ".join(each.opcode for each in function.instructions)
        assert re.match(
            rf"cutekernels_{plans[0].key.op.replace('.', '_')}_(forward|backward)_", function.name
        )
        assert not function.spills, plans
        assert not re.search(r"\b(LDL|STL)\b", opcodes), plans
        # A launch overlaps the end of the kernel before it, so nothing may touch memory before the wait.
        assert re.search(r"\b(ACQBULK|LDG|LDGSTS|STG|UBLKPF|UTMALDG)\b", opcodes)[1] == "ACQBULK", plans


def check_row_build(plans, code, arch):
    name, plan, function = str(arch), plans[0], row_function(code)
    opcodes = " ".join(each.opcode for each in function.instructions)
    assert max(each.shared_bytes for each in plans) <= arch.shared_bytes_each(max(plan.tile.resident, 1))
    assert function.registers * plan.tile.threads * max(plan.tile.resident, 1) <= 2**16
    assert plan.cluster <= arch.max_cluster
    assert ("UBLKPF" in opcodes) == any(each.lookahead for each in plans), plan
    assert ("STAS" in opcodes) == bool(plan.cluster > 1 and plan.sums)

    is_copy = plan.key.kernel in ("experts.gather", "lora.drop") and len(plan.operands) == 3
    packs = name in ("sm_100", "sm_103") and not is_copy
    assert bool(re.search(r"\bF(FMA|MUL|ADD)2\b", opcodes)) == packs, plan
    # What makes packed arithmetic equal its twin: the same rounding, denormals kept, and no addition fused.
    packed = re.findall(r"\b(add|sub|mul|fma)(\S*)\.f32x2\b", code.ptx)
    assert {modifiers for _, modifiers in packed} <= {".rn"}
    assert not re.search(r"\bF(FMA|MUL|ADD)2\.", opcodes)
    # The assembler may drop a step that no thread has columns in, and its multiply-adds then go too.
    empty_step = (
        plan.tile.strips == 1 and plan.tile.columns - plan.width >= plan.tile.lanes * plan.tile.vector
    )
    dropped = empty_step and opcodes.count("FFMA2") < packed.count(("fma", ".rn"))
    assert dropped or opcodes.count("FADD2") >= packed.count(("add", ".rn")), plan

    row_bytes = plan.width * max(each.itemsize for each in plan.having(Role.READ, Role.LOOKUP))
    if not any(each.aligned for each in plans):  # Parameters and tables have their own checks.
        assert not re.search(r"\bSTG\S*\.256\b", opcodes), plan
    if plan.width >= 16:
        widest = 256 if name != "sm_90" and plan.aligned else 128
        bits = widest if row_bytes % 32 == 0 else 128
        assert re.search(r"\bLDGSTS\S*\.128\b" if plan.tile.stages else rf"\bLDG\S*\.{bits}\b", opcodes), plan
        for output in plan.having(Role.WRITE):  # fp32 in and 16 bits out gives half a vector.
            stored = min(widest, 8 * plan.tile.vector * output.itemsize)
            assert re.search(rf"\bSTG\S*\.{stored}\b", opcodes), plan


def check_gemm_build(plans, code, arch):
    [plan], [function] = plans, code.functions
    opcodes = [each.opcode for each in function.instructions]
    assert plan.shared_bytes <= arch.shared_bytes_each(1)
    assert function.registers * THREADS >= WARPGROUP * (24 + 2 * 240)  # Or a consumer would wait for ever.
    products = [each for each in opcodes if each.startswith("HGMMA")]
    assert {each.split(".")[1] for each in products} == {f"64x{plan.tile.n}x16"}
    bands = plan.tile.consumer_rows // 64
    loops = (
        [bands, bands - 1] if plan.grouping is Grouping.ROWS else [bands]
    )  # The second is for short tiles.
    assert len(products) == sum(loops) * sum(term.depth // 16 for term in plan.terms)
    # The assembler waits after each product if it doubts the use of the accumulators.
    assert opcodes.count("WARPGROUP.DEPBAR.LE") == len(loops) * (len(plan.terms) + 1)
    assert (f"UTMALDG.{3 if plan.grouping else 2}D.MULTICAST" in opcodes) == (plan.tile.cluster > 1)
    # Gathered copies arrive on the stage's barrier.
    assert any(each.startswith("ARRIVES.LDGSTSBAR") for each in opcodes) == plan.gathers
    assert any(re.fullmatch(r"STG\S*\.128", each) for each in opcodes) == plan.traits.stores


def check_element_build(plans, code, arch):
    """A warp's threads compare their values, so none may have left before that."""
    [function] = code.functions
    opcodes = [each.opcode for each in function.instructions]
    before = function.instructions[: opcodes.index("MATCH.ANY")]
    assert not any(each.opcode == "EXIT" for each in before)
    assert not any(each.startswith(("ATOM", "RED")) for each in opcodes)  # Their order would vary.


def check_cast_build(plans, code, arch):
    [plan], [function] = plans, code.functions
    opcodes = " ".join(each.opcode for each in function.instructions)
    assert function.registers * plan.tile.threads <= 2**16
    assert re.search(r"\bLDG\S*\.128\b", opcodes)
    assert not re.search(r"\b(BAR|LDS|STS)\b", opcodes)
    assert ("E4M3" in opcodes) == (plan.key.kernel == "casting.cast")


def check_thin_build(plans, code, arch):
    [plan] = plans
    roles = {each.role for part in plan.parts for each in part.operands}
    [main] = [each for each in code.functions if "_sums_" not in each.name]
    opcodes = " ".join(each.opcode for each in main.instructions)
    assert len(code.functions) == 1 + bool(roles & {Role.ROW_RESULT, Role.COLUMN_SUM})
    assert plan.shared_bytes <= arch.shared_bytes_each(plan.tile.resident)
    assert main.registers * plan.tile.threads <= 2**16
    assert "HMMA.16816.F32" in opcodes
    assert re.search(r"\bLDGSTS\S*\.128\b", opcodes)
    assert ("HSET2" in opcodes) == plan.traits.drops
    assert not re.search(r"\b(ATOM|RED)\w*\b", opcodes)  # Their order would vary.


def check_chunk_build(plans, code, arch):
    """Only Hopper's tiles leave the instructions that every card has."""
    [plan], [function] = plans, code.functions
    opcodes = [each.opcode.partition(".")[0] for each in function.instructions]
    assert plan.shared_bytes <= arch.shared_bytes_each(plan.tile.resident)
    assert function.registers * plan.tile.threads * plan.tile.resident <= 2**16
    assert ("HGMMA" in opcodes) == plan.tile.wgmma == ("HMMA" not in opcodes)
    assert ("UTMALDG" in opcodes) == ("UTMASTG" in opcodes) == bool(plan.space.mapped)
    assert arch.major == 9 or not (plan.tile.wgmma or plan.space.mapped)
    # The assembler waits after each `wgmma` if it doubts the use of the accumulators.
    waits = sum(each.opcode == "WARPGROUP.DEPBAR.LE" for each in function.instructions)
    assert 2 * waits <= opcodes.count("HGMMA")
    assert not {"ATOM", "ATOMG", "ATOMS", "RED", "REDG"} & set(opcodes)  # Their order would vary.


def check_window_build(plans, code, arch):
    """Rows move in whole vectors, and no thread waits for another warp."""
    [plan] = plans
    [main] = [each for each in code.functions if "_sums_" not in each.name]
    opcodes = " ".join(each.opcode for each in main.instructions)
    bits = 8 * plan.tile.vector * plan.operands[0].dtype.itemsize
    assert len(code.functions) == 1 + bool(plan.having(Role.COLUMN_SUM))
    assert plan.shared_bytes <= arch.shared_bytes_each(1)
    assert re.search(rf"\bLDGSTS\S*\.{bits}\b", opcodes)
    assert re.search(rf"\bSTG\S*\.{bits}\b", opcodes) or not plan.having(Role.WRITE)
    assert not re.search(r"\b(BAR|ATOM\w*|REDG?)\b", opcodes)


def check_list_build(plans, code, arch):
    """Each list is moved once, in vectors, and most loads are in flight before the first store."""
    [plan], [function] = plans, code.functions
    vectors = [
        each.opcode[:3] for each in function.instructions if re.fullmatch(r"(LD|ST)G\S*\.128", each.opcode)
    ]
    lists = len(plan.constants["lists"]) if plan.key.kernel == "adamw.step" else 1
    assert sorted(vectors) == ["LDG"] * 4 * lists + ["STG"] * 4 * (lists - 1)
    assert "STG" not in vectors[: 3 * lists]
    assert function.registers <= 128
    assert not any(each.opcode.startswith(("ATOM", "RED")) for each in function.instructions)


# A new kind of plan fails without an entry.
CHECKS = {
    RowPlan: check_row_build,
    GemmPlan: check_gemm_build,
    ElementPlan: check_element_build,
    CastPlan: check_cast_build,
    ThinPlan: check_thin_build,
    ChunkPlan: check_chunk_build,
    WindowPlan: check_window_build,
    ListPlan: check_list_build,
}


@pytest.mark.parametrize(
    ("name", "family"),
    [(name, family) for name in READ for family in FAMILIES if name == "sm_90" or family not in HOPPERS_OWN],
)
def test_the_machine_code(name, family):
    if name == "sm_103" and tool("nvdisasm")[0] < (12, 9):
        pytest.skip("reading sm_103 takes nvdisasm 12.9: put a newer one on PATH")
    arch, own = (
        Arch.parse(name),
        [each for each in to_build(name) if each[0].key.kernel.startswith(f"{family}.")],
    )
    kernels = {each for each in KERNELS if each.startswith(f"{family}.")}
    kernels -= {each for each in kernels if name != "sm_90" and isinstance(KERNELS[each], GemmKernel)}
    assert {launch[0].key.kernel for launch in own} == kernels != set()
    for launch, code in zip(own, machine_codes(own, arch), strict=True):
        check_any_build(launch, code, arch)
        CHECKS[type(launch[0])](launch, code, arch)


def test_every_other_architecture_that_the_dispatcher_accepts():
    import cutlass

    from cutekernels.engines.cute import jit

    known = {Arch.parse(name) for name in cutlass.Arch.__members__}
    others = [arch for arch in known if not arch_refusal("nvidia-cutedsl", arch) and str(arch) not in READ]
    assert others
    for arch in others:
        found = [
            launch for case in (SOFTMAX.case(32, 32000), *LARGE_PLANS) for launch in launches(case, str(arch))
        ]
        # The assembler refuses a launch that asks for more threads or blocks than an SM has.
        most = [
            max(
                found,
                key=lambda launch: getattr(launch[0], "min_blocks", 1) * launch[0].tile.threads ** power,
            )
            for power in (0, 1)
        ]
        assert all(jit.fetch(launch, arch) for launch in (*found[:2], *most))
