"""Programs and files from the release at commit 542703c keep working. It wrote what is in its folder."""

import json
import runpy
from pathlib import Path

import pytest
import torch

import cutekernels as ck
from bench import __main__ as races
from bench import sweep
from bench.step import __main__ as steps
from cutekernels import cli
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import tuning
from cutekernels.testing.builds import launches
from cutekernels.testing.table import RMS_NORM
from cutekernels.testing.table.loss_ops import FUSED_LINEAR_CROSS_ENTROPY

FOLDER = Path(__file__).parent / "542703c"
RELEASED = json.loads((FOLDER / "interface.json").read_text())
REPORTS = json.loads((FOLDER / "commands.json").read_text())


@pytest.fixture(scope="module")
def describe():
    module = runpy.run_path(FOLDER.parent / "interface.py")
    return lambda section: module[f"describe_{section}"]()


def test_functions_take_the_same_arguments(describe):
    present = describe("functions")
    for name, released in RELEASED["functions"].items():
        positional = [each for each in released if each[1] != "keyword_only"]
        assert [each for each in present[name] if each[1] != "keyword_only"][
            : len(positional)
        ] == positional, name
        assert all(each in present[name] for each in released), name
        assert all(each[2] is not None for each in present[name] if each not in released), name


def test_classes_keep_their_members_and_tuples_their_length(describe):
    present = describe("classes")
    for name, released in RELEASED["classes"].items():
        assert set(present[name]["bases"]) >= set(released["bases"]), name
        assert set(present[name]["members"]) >= set(released["members"]), name
        assert present[name]["tuple"] == released["tuple"], name
    report = ck.patch(
        torch.nn.Sequential(torch.nn.LayerNorm(4), type("OddRMSNorm", (torch.nn.Module,), {})())
    )
    assert report.applied[0]._fields == ("part", "module", "kind", "effect")
    assert report.skipped[0]._fields == ("part", "module", "kind", "reason")


def test_commands_keep_their_flags(describe):
    present = describe("flags")
    for command, flags in RELEASED["flags"].items():
        assert set(present[command]) >= set(flags), command


def keys(value, place=""):
    """The places of all values but for a plan's fields, which may change."""
    if isinstance(value, dict) and not place.endswith(".plan"):
        return {key for name, inner in value.items() for key in keys(inner, f"{place}.{name}")}
    return {key for inner in value for key in keys(inner, place)} if isinstance(value, list) else {place}


@pytest.mark.compiler
@pytest.mark.parametrize("line", REPORTS)
def test_the_commands_reports_keep_their_keys(line, capsys):
    cli.main([*line.split(), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["format"] == 1
    assert keys(report) >= keys(REPORTS[line])


@pytest.mark.parametrize(
    ("program", "file", "figures"),
    [
        (races, "races.json", "| 159 | 1.06 |"),
        (steps, "steps.json", "| 110.0 | 14.6 |"),
        (sweep, "sweep.json", "of 2 cases"),
    ],
    ids=["races", "steps", "sweep"],
)
def test_the_benchmarks_reports_open(program, file, figures, capsys):
    assert program.main(["--show", str(FOLDER / file)]) == 0
    assert figures in " ".join(capsys.readouterr().out.split())


@pytest.mark.compiler
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_tuning_file_is_used(monkeypatch, fresh_routes):
    monkeypatch.setenv("CUTEKERNELS_TUNING_FILE", str(FOLDER / "tuning.json"))
    monkeypatch.setattr(tuning, "card_of", lambda device: tuning.Card("NVIDIA H200", Arch(9, 0)))
    plans = [
        plan
        for op in (RMS_NORM, FUSED_LINEAR_CROSS_ENTROPY)
        for (plan,) in launches(op.case(3, 1024, hidden=36), "sm_90")  # The library form has that kernel.
    ]
    assert [str(plan.tile) for plan in plans if plan.tuned] == [
        "vector=8 steps=1 lanes=128",
        "vector=8 steps=1 lanes=128 rows=2 resident=2 stages=3",
        "vector=8 steps=1 lanes=128 max_registers=64",
    ]


def test_pickles_and_checkpoints_of_modules_give_the_same_results():
    for module, state, inputs, result in torch.load(FOLDER / "modules.pt", weights_only=False):
        assert module.state_dict().keys() == state.keys()
        module.load_state_dict(state)
        assert repr(module)
        with ck.use_backend("torch"), ck.testing.expect_native("torch"):
            torch.testing.assert_close(module(*inputs), result)


@pytest.mark.optional
def test_pickles_of_patched_models_stay_patched():
    pytest.importorskip("transformers", "5.27")  # It wrote them.
    for model, tokens, loss in torch.load(FOLDER / "models.pt", weights_only=False):
        with ck.trace() as calls:
            torch.testing.assert_close(model(tokens, labels=tokens).loss, loss)
        assert {call.op for call in calls} >= {
            "rms_norm",
            "fused_add_rms_norm",
            "fused_linear_cross_entropy.loss",
        }
        assert {call.op for call in calls} & {"swiglu", "geglu"}
        assert {call.op for call in calls} & {"rope", "qk_norm"}
