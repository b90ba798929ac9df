"""What attention promises beyond the inherited suites."""

import contextlib
import dataclasses
import itertools
import pickle
import re
from pathlib import Path

import flash_imitation
import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import cutekernels as ck
from cutekernels import _compat
from cutekernels.dispatch import task
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CHAIN, CUTEDSL, TORCH, TRITON
from cutekernels.engines.cute import flash
from cutekernels.ops.attention import ahead, reference
from cutekernels.replay import programs
from cutekernels.testing import parity
from cutekernels.testing.accuracy import assert_same_bits, assert_same_results
from cutekernels.testing.builds import explained
from cutekernels.testing.cases import NATIVE, Case
from cutekernels.testing.table import ATTENTION, cases_of
from cutekernels.testing.table.attention import FP32, SINKS, SOFTCAP, UNEVEN, packed
from cutekernels.testing.views import VIEWS

WITH_SINKS = packed(16, path=SINKS, shapes={"sinks": (16,)}, options=UNEVEN | {"window": 128})


@pytest.fixture
def imitated(monkeypatch, fresh_routes):
    """CPU tensors get an H100's plans and steps. Only the libraries' kernels are imitations."""
    monkeypatch.setattr(task, "arch_of", lambda device: Arch(9, 0))
    monkeypatch.setattr(flash, "launcher", lambda function, device: function)
    monkeypatch.setattr(flash, "import_problem", lambda: None)
    monkeypatch.setattr(flash, "softcap_functions", lambda softcap: (softcap, softcap))
    for name in ("flash_forward", "flash_backward", "aten_flash_forward", "aten_flash_backward"):
        monkeypatch.setitem(_compat.PRIVATE_NAMES, name, f"{flash_imitation.__name__}:{name}")


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.compiler), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("imitated")
    return request.param


@pytest.fixture(params=CHAIN)
def backend(request, device):
    with ck.use_backend(request.param, strict=True):
        yield request.param


@contextlib.contextmanager
def deterministic(is_on=True):
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def heads(tokens, device="cpu", dtype=torch.bfloat16):
    generator = torch.Generator(device).manual_seed(0)
    drawn = (torch.randn(1, tokens, n, 64, generator=generator, device=device) for n in (4, 2, 2))
    return [each.to(dtype).transpose(1, 2).requires_grad_() for each in drawn]


def ends_of(lengths, device="cpu", dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype, device=device)


def both_passes(inputs, function=ck.attention, **options):
    y = function(*inputs, is_causal=True, **options)
    gradients = torch.autograd.grad(y, inputs, y.detach())
    return dict(zip(("y", "dquery", "dkey", "dvalue"), (y.detach(), *gradients), strict=True))


@pytest.mark.parametrize("case", cases_of(ATTENTION), ids=str)
def test_cell(case, device):
    expected = oracle.expected(case, device)
    parity.compare(CUTEDSL, cute := parity.run(case, CUTEDSL, device), expected)
    parity.compare_with_triton(cute, parity.run(case, TRITON, device), expected)
    if device == "cpu":
        parity.compare(TORCH, parity.run(case, TORCH, device), expected)


@st.composite
def random_cases(draw, is_free):
    """Unless it `is_free`, a case keeps to kernels that the cells compile."""
    lengths = st.sampled_from([0, 1, 2, 127, 128, 129]) | st.integers(0, 200)
    pairs = [(70, 70), *draw(st.lists(st.tuples(lengths, lengths), max_size=4))]
    queries, keys = zip(*draw(st.permutations(pairs)), strict=True)
    options = {"lengths": queries, "key_lengths": draw(st.sampled_from([queries, keys]))}
    options["window"] = draw(st.none() | st.integers(2, 300))
    options["value_size"] = draw(st.integers(8, 64))
    views = {name: draw(st.sampled_from(list(VIEWS))) for name in ("query", "key", "value", "dy")}
    if is_free:
        options["key_heads"] = draw(st.sampled_from([1, 2, 4]))
        options["is_causal"] = bool(options["window"]) or draw(st.booleans())
    return packed(4, draw(st.integers(8 if is_free else 57, 64)), options=options, views=views)


@settings(max_examples=12)
@given(data=st.data())
def test_random_case(backend, device, data):
    parity.check_accuracy(data.draw(random_cases(is_free=device == "cpu")), backend, device)


@pytest.mark.parametrize("pair", list(itertools.permutations(CHAIN, 2)), ids="-then-".join)
@pytest.mark.parametrize("case", [WITH_SINKS, packed(options=UNEVEN)], ids=["sinks", "plain"])
def test_any_backward_pass_follows_any_forward_pass(case, pair, device, plant):
    for phase, wanted in zip(("forward", "backward"), pair, strict=True):
        for earlier in CHAIN[: CHAIN.index(wanted)]:
            plant(earlier, phase, refuse=True)
    with ck.trace() as calls:
        results = parity.both_passes(case, case.arguments(device))
    arch = calls[0].arch and Arch.parse(calls[0].arch)
    assert [call.backend for call in calls] == [
        case.path.from_backend(each, "forward", arch)[0] for each in pair
    ]
    parity.compare("both", {name: t.detach() for name, t in results.items()}, oracle.expected(case, device))


@pytest.mark.parametrize(
    "fault",
    [
        {"window": 127},
        {"window": 129},
        {"scale": 0.128},
        {"softcap": 10.0},
        {"sinks": None},
        {"key_lengths": (301, 69, 140, 0, 60, 257)},
    ],
    ids=str,
)
def test_a_slightly_different_attention_fails_the_bound(fault):
    arguments, expected = WITH_SINKS.arguments("cpu"), oracle.expected(WITH_SINKS)
    results = parity.both_passes(WITH_SINKS, arguments | fault)
    for name in ("y", "dquery", "dkey", "dvalue"):
        with pytest.raises(AssertionError, match=f"^{name} on torch"):
            parity.compare("torch", {name: results[name].detach()}, {name: expected[name]})


@pytest.mark.parametrize("is_causal", [False, True])
def test_defaults_equal_pytorchs(is_causal):
    inputs = heads(33, dtype=torch.float64)
    wanted = F.scaled_dot_product_attention(*inputs, is_causal=is_causal, enable_gqa=True)
    torch.testing.assert_close(ck.attention(*inputs, is_causal=is_causal), wanted)


@pytest.mark.parametrize("options", [{}, {"window": 20}, {"is_causal": False}], ids=str)
def test_the_torch_backend_works_in_blocks(options, monkeypatch):
    sizes, matmul = [], reference._matmul
    monkeypatch.setattr(reference, "MAX_SCORES", 2**15)
    monkeypatch.setattr(reference, "_matmul", lambda *both: sizes.append(both[0].numel()) or matmul(*both))
    parity.check_accuracy(packed(size=8, options=UNEVEN | options), "torch", "cpu")
    assert max(sizes) <= 2**15


def test_a_window_of_one_gives_the_values(backend, device):
    query, key, value = heads(300, device)
    y = ck.attention(query, key, value, is_causal=True, window=1, cu_seqlens=ends_of((100, 200), device))
    torch.testing.assert_close(y, value.repeat_interleave(2, 1), rtol=2**-7, atol=0)


def test_results_are_token_major(backend, device):
    results = parity.run(Case(ATTENTION, (2, 4, 200, 64), NATIVE), backend, device)
    assert all(result.transpose(1, 2).is_contiguous() for result in results.values())


def test_autocast_casts_the_heads(backend, device):
    inputs = heads(200, device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found = both_passes(inputs)
    wanted = both_passes(heads(200, device))
    assert_same_results(found, {name: t if name == "y" else t.float() for name, t in wanted.items()})


def test_fp32_sinks_get_an_fp32_gradient(device):
    case = dataclasses.replace(WITH_SINKS, dtypes={"sinks": torch.float32})
    truth = parity.expect(case, device)["dsinks"].truth.float()
    for backend in (CUTEDSL, TRITON):
        found = parity.run(case, backend, device)["dsinks"]
        torch.testing.assert_close(found, truth, rtol=0, atol=2**-6 * float(truth.abs().max()))


@pytest.mark.parametrize("poison", [1000.0, torch.nan])
def test_one_sample_changes_no_other(poison, backend, device):
    inputs, ends = heads(300, device), ends_of((100, 70, 130), device)
    wanted = both_passes(inputs, cu_seqlens=ends)
    for each in inputs:
        each.detach()[:, :, 100:170] = poison
    found = both_passes(inputs, cu_seqlens=ends)
    others = [*range(100), *range(170, 300)]
    # FlashAttention-4's backward kernel for sm_90 multiplies a neighbour's queries by zero.
    for name in wanted if backend == "torch" or poison == 1000 else ["y"]:
        assert_same_bits(name, found[name][:, :, others], wanted[name][:, :, others])


def test_boundaries_in_int64_and_strided(backend, device):
    inputs, ends = heads(200, device), ends_of((120, 80), device)
    wanted = both_passes(inputs, cu_seqlens=ends)
    for other in (ends.long(), ends.repeat_interleave(2)[::2], F.pad(ends, (1, 0))[1:]):
        assert_same_results(both_passes(inputs, cu_seqlens=other), wanted)


def test_new_batches_are_not_recorded_again(backend, device, monkeypatch, fresh_routes):
    made, real = [], programs.Recording
    monkeypatch.setattr(programs, "Recording", lambda tensors: made.append(None) or real(tensors))
    for samples in range(7, 12):
        lengths = [20 * samples, *[9] * samples]
        inputs, options = heads(sum(lengths), device), {"cu_seqlens": ends_of(lengths, device)}
        replayed = both_passes(inputs, max_seqlen=max(lengths), **options)
    assert len(made) == 2
    programs.forget_programs()
    assert_same_results(replayed, both_passes(inputs, max_seqlen=max(lengths), **options))


def test_one_graph_serves_every_batch():
    torch.compiler.reset()
    compiled = torch.compile(ck.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ((300, 5, 7, 9, 11), (20, 400, 3, 3, 3, 0, 8), (512, 1)):
        inputs = heads(sum(lengths))
        options = {"cu_seqlens": ends_of(lengths), "max_seqlen": max(lengths), "window": 50}
        with torch.compiler.set_stance("default" if lengths[0] == 300 else "fail_on_recompile"):
            assert_same_results(both_passes(inputs, compiled, **options), both_passes(inputs, **options))


def test_gradients_repeat_in_deterministic_mode(gpu_target):
    inputs, options = heads(6000, "cuda"), {"cu_seqlens": ends_of((4000, 2000), "cuda"), "max_seqlen": 4000}
    wanted = both_passes(inputs, **options)
    with deterministic(), ck.use_backend(gpu_target.backend):  # sm_12x falls back.
        first, *others = (both_passes(inputs, **options) for _ in range(20))
    for other in others:
        assert_same_results(other, first)
    torch.testing.assert_close(first, wanted, rtol=2**-6, atol=2**-6)


def test_a_graph_replays_new_boundaries(gpu_target):
    inputs, ends, graph = heads(300, "cuda"), ends_of((100, 200), "cuda"), torch.cuda.CUDAGraph()
    wanted = both_passes(inputs, cu_seqlens=ends_of((250, 50), "cuda"), max_seqlen=256)
    with torch.cuda.graph(graph):
        found = both_passes(inputs, cu_seqlens=ends, max_seqlen=256)
    ends[1] = 250
    graph.replay()
    assert_same_results(found, wanted)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            ("cu_seqlens", {"cu_seqlens": torch.tensor(ends)})
            for ends in ([1, 300], [0, 299], [0, 9, 8, 300])
        ),
        ("cu_seqlens", {"cu_seqlens": (ends_of([300]), ends_of([100, 200]))}),
        ("max_seqlen", {"cu_seqlens": ends_of([300]), "max_seqlen": 200}),
        ("window", {"window": 8}),
    ],
)
def test_the_torch_backend_names_wrong_boundaries(name, options):
    with pytest.raises(ValueError, match=f"^{name} "):
        ck.attention(*heads(300), **options)


@pytest.mark.parametrize(
    ("case", "start", "reason"),
    [
        (packed(path=FP32, dtype=torch.float32), CUTEDSL, "dtype"),
        (packed(path=SOFTCAP, options={"softcap": 30.0}), TRITON, "option"),
        (packed(size=264), CUTEDSL, "shape"),
    ],
    ids=["fp32", "softcap", "large"],
)
def test_a_fallback_warns_and_strict_refuses(case, start, reason, device):
    arguments = case.arguments(device)
    with ck.use_backend(start, strict=True), pytest.raises(ck.FallbackError, match=rf"refused \({reason}\)"):
        case.op.function(**arguments)
    with (
        ck.use_backend(start),
        pytest.warns(ck.FallbackWarning),
        ck.testing.expect_fallback(reason, to="torch"),
    ):
        parity.both_passes(case, arguments)
    assert "torch fallback" in str(ck.summary())


@pytest.mark.interpreter
def test_the_interpreter_cannot_run_it():
    with (
        ck.use_backend(TRITON),
        pytest.warns(ck.FallbackWarning),
        ck.testing.expect_fallback("device", to="torch"),
    ):
        ck.attention(*heads(8))


def documented_kernels():
    page = (Path(__file__).parents[2] / "docs/ops.md").read_text()
    rows = re.findall(r"^\| `(nvidia-\w+)` \| (.*?) \| (.*?) \| (\d+) \|(.*?)\|$", page, re.MULTILINE)
    assert len(rows) == 3
    return [(*row[:2], arch, int(row[3]), row[4]) for row in rows for arch in row[2].split(", ")]


@pytest.mark.compiler
@pytest.mark.parametrize(("start", "library", "arch", "limit", "lacks"), documented_kernels())
def test_the_table_of_kernels_is_true(start, library, arch, limit, lacks):
    def paths(size=64, rows=2, is_deterministic=False, **changes):
        case = Case(ATTENTION, (rows, 4, 200, size), NATIVE, **changes)
        with ck.use_backend(start), deterministic(is_deterministic):
            calls = ck.explain(ATTENTION.function, arch=arch, **case.arguments("meta"))
        return [call.reason or call.plan.library for call in calls]

    assert paths(limit) == paths(rows=65_535) == [library] * 2
    assert paths(limit + 1) == paths(rows=65_536) == ["shape"] * 2
    for name, changes in {
        "softcap": {"options": {"softcap": 30.0}},
        "sinks": {"shapes": {"sinks": (4,)}},
        "deterministic mode": {"is_deterministic": True},
    }.items():
        assert paths(**changes) == ["option" if name in lacks else library] * 2


@pytest.mark.compiler
@pytest.mark.parametrize("arch", [Arch(9, 0), Arch(10, 0), Arch(10, 3), Arch(12, 0)], ids=str)
def test_flash_attention_has_a_backward_kernel_for_each_planned_size(arch):
    from cutekernels.ops.attention.nvidia_cutedsl import backward

    assert flash.import_problem() is None
    from flash_attn.cute import config, interface

    sizes = range(8, 129 if arch.major == 12 else 257, 8)
    for size, value_size, key_heads, causal in itertools.product(sizes, sizes, (2, 4), (False, True)):
        planned = backward.kernel_sizes(size, value_size, key_heads != 4, arch)
        interface._validate_head_dims(*planned, arch.major, 8)
        problem = 10 * arch.major + arch.minor, *planned, 4, key_heads, "torch.bfloat16"
        config.select_bwd_config(config.BwdHeuristicInputs(*problem, num_sms=132, causal=causal))
        assert planned[0] >= size
        assert planned[1] >= value_size


@pytest.mark.compiler
@pytest.mark.parametrize("is_users", [False, True])
def test_compiled_kernels_are_kept_and_the_environment_is_left_alone(python, tmp_path, is_users):
    script = """
        import os, torch
        from cutekernels.engines.cute import cache, flash
        if not torch.cuda.is_available():
            flash.cache_folder = lambda: cache.directory() / "flash-attn-4"
        assert flash.import_problem() is None
        print([name for name in os.environ if name.startswith("FLASH_ATTENTION_CUTE")])
        print(flash._compat.flash_backward.compile_cache.cache_path)
    """
    own = {"FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(tmp_path / "own")} if is_users else {}
    *_, variables, folder = python(script, CUTEKERNELS_CACHE_DIR=str(tmp_path), **own)().splitlines()
    assert variables == str(list(own))
    assert Path(folder).is_relative_to(tmp_path / ("own" if is_users else "flash-attn-4"))


@pytest.mark.compiler
@pytest.mark.parametrize(
    "case",
    [
        WITH_SINKS,
        packed(size=60, options={"softcap": 5.0, "max_seqlen": None}, frozen=("key",)),
        Case(ATTENTION, (2, 2, 200, 192), NATIVE, options={"key_heads": 2, "keys": 130, "value_size": 128}),
    ],
    ids=str,
)
def test_compiling_ahead_makes_the_calls_of_a_real_pass(case, imitated, monkeypatch):
    def described(value):
        return (value.shape, value.dtype) if torch.is_tensor(value) else value

    def note(*arguments, **keywords):
        seen.append([*map(described, arguments), {name: described(each) for name, each in keywords.items()}])
        return None, None, None, keywords["learnable_sink"]

    seen = []
    monkeypatch.setattr(flash, "pretend", lambda target: None)
    for name in ("flash_forward", "flash_backward"):
        monkeypatch.setattr(flash_imitation, name, note)
    for each in ahead.passes_in([*explained(case, "sm_90")] * 2):
        ahead.compile_pass(flash.Target(Arch(9, 0)), pickle.loads(pickle.dumps(each)))
    with ck.use_backend(CUTEDSL, strict=True):
        parity.both_passes(case, case.arguments("cpu"))
    assert len(seen) == 4
    assert seen[:2] == seen[2:]


@pytest.mark.compiler
@pytest.mark.parametrize(
    "case", [packed(dtype=torch.float32), Case(ATTENTION, (2, 4, 0, 64), NATIVE)], ids=str
)
def test_a_fallback_or_an_empty_call_has_nothing_to_compile(case):
    assert not ahead.passes_in(explained(case, "sm_90"))


@pytest.mark.gpu
def test_a_call_that_was_compiled_ahead_compiles_nothing(python, tmp_path):
    case, target = packed(), flash.Target.of_this_gpu()
    job = pickle.dumps((target, ahead.passes_in(explained(case, str(target.arch)))))
    compiling = f"""
        import pickle, torch
        from cutekernels.ops.attention.ahead import compile_pass
        target, passes = pickle.loads({job!r})
        for each in passes:
            compile_pass(target, each)
        assert not torch.cuda.is_initialized()
    """
    calling = """
        import cutlass.cute
        from cutekernels.testing import parity
        from cutekernels.testing.table.attention import packed
        cutlass.cute.compile = None
        parity.check_accuracy(packed(), "nvidia-cutedsl", "cuda")
    """
    for script in (compiling, calling):
        python(script, CUTEKERNELS_CACHE_DIR=str(tmp_path))()


@pytest.mark.gpu
def test_a_second_process_compiles_nothing_and_neither_warns(python, tmp_path):
    script = """
        import sys, warnings, torch, cutekernels as ck
        ck.set_backend("nvidia-cutedsl", strict=True)
        if not {compiles}:
            import cutlass.cute
            cutlass.cute.compile = None
        x = torch.ones(2, 2, 200, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        ck.attention(x, x, x).sum().backward()
        torch.testing.assert_close(x.grad, torch.ones_like(x), rtol=0, atol=2**-4)
        warnings.warn("the user's own")
    """
    for compiles in (True, False):
        output = python(script.format(compiles=compiles), CUTEKERNELS_CACHE_DIR=str(tmp_path))()
        assert "the user's own" in output
        assert "flash_attn" not in output
