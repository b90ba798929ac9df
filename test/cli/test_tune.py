"""`cutekernels tune`, and the file that it writes."""

import argparse
import dataclasses
import json
import warnings

import pytest
import torch

import cutekernels as ck
from cutekernels._compiling import launches_in
from cutekernels.cli import contests, doctor, trial
from cutekernels.cli.model_steps import ModelStep
from cutekernels.cli.reports import device
from cutekernels.engines.cute import tuning
from cutekernels.engines.cute.chunk.plan import ChunkPlan
from cutekernels.engines.cute.element.plan import ElementPlan
from cutekernels.engines.cute.gemm.plan import GemmPlan
from cutekernels.engines.cute.kernel import KERNELS
from cutekernels.engines.cute.thin.plan import ThinPlan
from cutekernels.engines.cute.window.plan import WindowPlan
from cutekernels.testing.accuracy import assert_same_bits
from cutekernels.testing.builds import launches
from cutekernels.testing.table import CAUSAL_CONV1D, GATED_DELTA_RULE, KERNEL_OPS, MOE_MLP
from cutekernels.testing.typical import typical_case

TUNED_OPS = *KERNEL_OPS, GATED_DELTA_RULE
TUNE = "tune --op rms_norm --shape 64x1024 --candidates 3 --workers 1"

# Format 1, as `tune` writes it.
TILE = {
    "vector": 8,
    "steps": 1,
    "lanes": 128,
    "rows": 1,
    "cluster": 1,
    "resident": 0,
    "parts": 1,
    "stages": 0,
    "max_registers": 255,
}
PLACE = {"op": "rms_norm", "kernel": "norm.rms_forward", "width": 1024, "dtype": "bfloat16"}


def entry(card, **changes):
    return {"card": card.name, "arch": str(card.arch), **PLACE, "tile": TILE} | changes


def write(file, *entries):
    file.write_text(json.dumps({"format": 1, "plans": entries}))


def normalise(rows=4, width=1024, dtype=torch.bfloat16):
    torch.manual_seed(0)
    x = torch.randn(300, width, device=device()).to(dtype)[:rows]
    with ck.trace() as calls:
        return ck.rms_norm(x), calls


@pytest.fixture
def rigged(monkeypatch, card):
    """Each kernel's second candidate wins."""
    race = contests._race

    def second_wins(contest):
        assert contest.tiles[0] in race(contest)
        return {contest.tiles[0]: 2.0, contest.tiles[1]: 1.0}

    monkeypatch.setattr(contests, "_race", second_wins)
    if device() == "cpu":
        monkeypatch.setattr(contests, "device_microseconds", lambda step, repeats: 1.0)
        monkeypatch.setattr(contests, "compile_all", lambda launches, *args: [None] * len(launches))


def test_winners_are_stored_and_used_at_every_row_count(command, card, rigged, tuning_file):
    usual = normalise()[1][0]
    report = command(f"{TUNE} --json")
    assert [each["kernel"] for each in report["plans"]] == ["norm.rms_forward", "norm.rms_backward"]
    (few, [call]), (many, [other]) = normalise(), normalise(300)
    assert (usual.tuned, call.tuned, other.tuned) == (False, True, True)
    assert str(usual.plan.tile) != str(call.plan.tile) == str(other.plan.tile) == report["plans"][0]["plan"]
    assert_same_bits("y", few, many[:4])
    assert "tuned" in str(ck.Trace([call]))
    assert json.loads(ck.Trace([call]).to_json())["calls"][0]["tuned"]
    [first, _] = json.loads(tuning_file.read_text())["plans"]
    assert first == entry(card, tile=dataclasses.asdict(call.plan.tile))


@pytest.mark.parametrize(
    ("op", "arch"),
    [(op, arch) for op in TUNED_OPS for arch in ("sm_100", "sm_90") if op.has_matmuls or arch == "sm_100"],
    ids=str,
)
@pytest.mark.compiler
def test_every_op_can_be_tuned(op, arch, command, pretend_card, tuning_file, monkeypatch):
    pretend_card(arch)
    monkeypatch.setattr(trial, "is_guarded", lambda arch: False)  # test_switch.py has the rest.
    monkeypatch.setattr(contests, "device_microseconds", lambda step, repeats: 1.0)
    monkeypatch.setattr(contests, "compile_all", lambda launches, *args: [None] * len(launches))
    shape = "2x8x64" if op == CAUSAL_CONV1D else "2x4x8x64"
    plans = command(f"tune --op {op.name} --shape {shape} --candidates 2 --json")["plans"]
    assert {each["op"].partition(".")[0] for each in plans} == {op.name}
    assert len(tuning.read(tuning_file).tiles) == len(plans)
    assert not list(doctor._tuning_problems(tuning.read(tuning_file)))


@pytest.mark.compiler
@pytest.mark.parametrize(("arch", "lora"), [("sm_90", 8), ("sm_100", None)])
def test_a_model_has_a_contest_for_each_of_its_kernels(arch, lora, model_folder):
    pytest.importorskip("peft")
    given = argparse.Namespace(
        model=str(model_folder), lora=lora, dtype=None, shape=None, trust_remote_code=False
    )
    calls = (step := ModelStep(given)).calls(card := tuning.Arch.parse(arch))
    found = contests.find([recipe.case for recipe in step.recipes(calls)], card, 1)
    left = {plan.key for plan, *_ in launches_in(calls)} - {each.key for each in found}
    assert {key.kernel for key in left} <= {
        "scaling.scale",
        "linear_loss.merge",
        "adamw.step",
        "adamw.sum_squares",
    }
    assert "fused_linear_logprob" in {each.case.op.name for each in found}


@pytest.mark.compiler
def test_each_kernel_is_timed_in_a_case_that_runs_it():
    case, arch = typical_case(MOE_MLP, (64, 2048, 768)), tuning.Arch(10, 0)
    sizes = {
        each.key.kernel: (each.case.hidden, each.case.shape[-1]) for each in contests.find([case], arch, 1)
    }
    wide, inner = ("experts.gather", "experts.combine"), ("experts.activate", "experts.differentiate")
    assert sizes == dict.fromkeys(wide, (2048, 64)) | dict.fromkeys(inner, (64, 768))


def test_tuning_again_keeps_all_other_entries(command, card, rigged, tuning_file):
    others = [entry(card) | {"card": "Another GPU"}, {"damaged": True}]
    write(tuning_file, entry(card), *others)
    with pytest.warns(RuntimeWarning, match="plan 3 is damaged"):
        command(TUNE)
    stored = json.loads(tuning_file.read_text())["plans"]
    assert (stored[:2], len(stored)) == (others, 4)


def test_a_wrong_winner_is_not_stored(command, card, rigged, plant, tuning_file):
    plant("nvidia-cutedsl", "forward", tamper=lambda t: t.y.mul_(1.03))
    assert "against float64" in command(TUNE, status=1).out
    assert not tuning_file.exists()


def test_a_compiler_that_fails_is_no_win_for_the_built_in_plans(command, card, monkeypatch, tuning_file):
    monkeypatch.setattr(contests, "compile_all", lambda launches, *args: ["its process died"] * len(launches))
    assert "did not compile: its process died" in command(TUNE, status=1).out
    assert not tuning_file.exists()


def test_with_no_gpu_it_fails(command, no_gpu):
    assert "no NVIDIA GPU" in command(TUNE, status=1).out


def test_format_1_serves_only_its_op_width_dtype_and_card(card, tuning_file):
    write(tuning_file, entry(card), entry(card, width=1000) | {"card": "Another GPU"})
    assert dataclasses.asdict(normalise()[1][0].plan.tile) == TILE
    x = torch.ones(4, 1024, dtype=torch.bfloat16, device=device())
    with ck.trace() as calls:
        normalise(width=1000), normalise(dtype=torch.float16), ck.fused_add_rms_norm(x, x)
    assert [call.tuned for call in calls] == [False] * 3
    assert not ck.explain(ck.rms_norm, x, arch="sm_121")[0].tuned


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tile": TILE | {"lanes": 64}}, "cover 1024 columns"),
        ({"tile": TILE | {"lanes": 64, "parts": 2}}, "holds its row whole"),
        ({"tile": TILE | {"cluster": 32}}, "a cluster has at most"),
        ({"tile": TILE | {"vector": 4, "steps": 2}}, "a vector must be"),
        ({"tile": TILE | {"rows": 0}}, "positive"),
        ({"tile": TILE | {"rows": 16}}, "1024 threads"),
        ({"tile": TILE | {"steps": "1"}}, "steps must be of type int"),
        ({"tile": None}, "expected an object"),
        ({"width": 1024.0}, "width must be of type int"),
        ({"width": -5}, "width must be from 1 to"),
        ({"arch": "new"}, "arch must look like"),
    ],
)
def test_a_bad_entry_is_reported_and_not_used(command, card, tuning_file, changes, message):
    write(tuning_file, entry(card, **changes), entry(card, width=1000))
    before = tuning_file.read_bytes()
    with warnings.catch_warnings(record=True, action="always") as caught:
        tuned = [normalise(*size)[1][0].tuned for size in [(4, 1024), (5, 1024), (4, 1000)]]
    assert tuned == [False, False, True]
    assert [message in str(each.message) for each in caught if str(tuning_file) in str(each.message)] == [
        True
    ]
    assert message in command("doctor", status=1).out
    assert tuning_file.read_bytes() == before


@pytest.mark.parametrize("op", ["sofmax", "softmax", "rms_norm.loss"])
def test_doctor_finds_an_entry_that_no_call_can_use(op, command, card, tuning_file):
    write(tuning_file, entry(card, op=op))
    assert "no op of that name runs that kernel" in command("doctor", status=1).out


def test_a_huge_file_is_refused_unread(command, card, tuning_file):
    with tuning_file.open("wb") as file:
        file.truncate(9 * 2**30)
    assert "larger than 32 MiB" in command("doctor", status=1).out


NESTED = [b'{"format": 1, "plans": %b}' % (b"[" * depth + b"]" * depth) for depth in (40, 2000)]


@pytest.mark.parametrize(
    "contents",
    [b"", b"\xff{", b"[]", b'{"format": 1}', b'{"format": 2, "plans": []}', *NESTED],
    ids=lambda contents: f"{contents[:26]}{len(contents)}",
)
def test_an_unreadable_file_is_reported_and_never_replaced(command, card, tuning_file, contents):
    tuning_file.write_bytes(contents)
    with pytest.warns(RuntimeWarning, match="built-in plans"):
        assert not normalise()[1][0].tuned
    assert "left as it is" in command(TUNE, status=1).out
    assert tuning_file.read_bytes() == contents


@pytest.mark.compiler
@pytest.mark.parametrize("name", ["sm_90", "sm_100", "sm_120"])
def test_built_in_tiles_are_legal_and_have_rivals(name):
    arch = tuning.Arch.parse(name)
    for op in TUNED_OPS:
        for width in (1, 100, 4096, 5120, 50257, 65536):
            for plan, *_ in launches(op.case(3, width), name):
                kernel = KERNELS[plan.key.kernel]
                if isinstance(plan, GemmPlan):
                    assert kernel.candidates(plan.key, arch)[1].library
                    continue
                if isinstance(plan, ElementPlan):
                    assert kernel.candidates(plan.key, arch) == [plan.tile]
                    continue
                if isinstance(plan, (ChunkPlan, ThinPlan, WindowPlan)):
                    assert plan.tile in kernel.candidates(plan.key, arch)
                    assert kernel.fault(plan.key, arch, plan.tile) is None
                    continue
                usual = kernel._rules(plan.key, arch).built_in_tile()
                assert kernel.fault(plan.key, arch, usual) is None, plan
                if plan.width == 4096:
                    tiles = kernel.candidates(plan.key, arch)
                    assert tiles[0] == usual
                    assert len(tiles) > 1, plan


@pytest.mark.compiler
def test_the_kernel_names_in_tuning_files_stay():
    for op in KERNEL_OPS:
        launches(op.case(3, 64), "sm_100")
    names = {
        "experts": "gather combine activate differentiate",
        "linear": "activate differentiate",
        "linear_loss": "measure merge differentiate",
        "norm": "rms_forward rms_backward layer_forward layer_backward",
        "group_norm": "row_moments column_totals column_moments row_overlaps column_overlaps "
        "group_statistics group_slopes sum_samples normalise input_gradient group_forward group_backward",
        "rope": "rotate rotate_back norm_heads norm_heads_back",
        "softmax": "softmax_forward softmax_backward",
        "glu": "forward backward",
        "cross_entropy": "forward both backward",
        "divergence": "kl_terms kl_sums kl_backward jsd_forward jsd_backward logits_forward logits_backward",
    }
    assert {f"{family}.{name}" for family in names for name in names[family].split()} <= KERNELS.keys()
