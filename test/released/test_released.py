"""Programs and files from each release keep working. The commit that names a folder wrote what is in it.

The reports of timings are excerpts of that commit's published ones. bf1af91 tuned on a pretend card.
"""

import contextlib
import dataclasses
import json
import runpy
from pathlib import Path

import pytest
import torch

import cutekernels as ck
from bench import __main__ as races
from bench import convergence, heads, sweep
from bench.census import __main__ as census
from bench.step import __main__ as steps
from cutekernels import cli
from cutekernels.cli.arguments import OPS_BY_NAME
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import tuning
from cutekernels.engines.cute.gemm import switch
from cutekernels.testing.builds import explained, launches
from cutekernels.testing.table import RMS_NORM
from cutekernels.testing.table.loss_ops import FUSED_LINEAR_CROSS_ENTROPY
from cutekernels.testing.typical import typical_case

FOLDER = Path(__file__).parent
RELEASES = ("542703c", "bf1af91")


def read(release, name):
    return json.loads((FOLDER / release / name).read_text())


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def describe():
    module = runpy.run_path(FOLDER / "interface.py")
    return lambda section: module[f"describe_{section}"]()


def test_functions_take_the_same_arguments(describe, release):
    present = describe("functions")
    for name, released in read(release, "interface.json")["functions"].items():
        required = [each[0] for each in released if each[2] is None]  # Such a one may gain a default.
        now = [[each[0], each[1], None if each[0] in required else each[2]] for each in present[name]]
        positional = [each for each in released if each[1] != "keyword_only"]
        assert [each for each in now if each[1] != "keyword_only"][: len(positional)] == positional, name
        assert all(each in now for each in released), name
        assert all(each[2] is not None for each in now if each not in released), name


def test_classes_keep_their_members_and_tuples_their_length(describe, release):
    present = describe("classes")
    for name, released in read(release, "interface.json")["classes"].items():
        assert set(present[name]["bases"]) >= set(released["bases"]), name
        assert set(present[name]["members"]) >= set(released["members"]), name
        assert present[name]["tuple"] == released["tuple"], name
    report = ck.patch(
        torch.nn.Sequential(torch.nn.LayerNorm(4), type("OddRMSNorm", (torch.nn.Module,), {})())
    )
    assert report.applied[0]._fields == ("part", "module", "kind", "effect")
    assert report.skipped[0]._fields == ("part", "module", "kind", "reason")


def test_commands_keep_their_flags(describe, release):
    present = describe("flags")
    for command, flags in read(release, "interface.json")["flags"].items():
        assert set(present[command]) >= set(flags), command


def keys(value, place=""):
    """The places of all values but for a plan's fields, which may change."""
    if isinstance(value, dict) and not place.endswith(".plan"):
        return {key for name, inner in value.items() for key in keys(inner, f"{place}.{name}")}
    return {key for inner in value for key in keys(inner, place)} if isinstance(value, list) else {place}


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("release", "line"), [(each, line) for each in RELEASES for line in read(each, "commands.json")]
)
def test_the_commands_reports_keep_their_keys(release, line, capsys):
    cli.main([*line.split(), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["format"] == 1
    assert keys(report) >= keys(read(release, "commands.json")[line])


@pytest.mark.parametrize(
    ("program", "file", "figures"),
    [
        (races, "542703c/races.json", "| 159 | 1.06 |"),
        (steps, "542703c/steps.json", "| 110.0 | 14.6 |"),
        (sweep, "542703c/sweep.json", "of 2 cases"),
        (races, "bf1af91/races.json", "| 224 | 1.03 |"),
        (heads, "bf1af91/heads.json", "| 4.0 | 4.2 | 7.8 | 1034 | 1655 |"),
        (steps, "bf1af91/steps.json", "| 212.3 | 33.4 |"),
        (sweep, "bf1af91/sweep.json", "of 2 cases"),
        (convergence, "bf1af91/curves.json", "| 500 | 0.7917 | 0.7925 (+0.1%) |"),
        (census, "bf1af91/census.json", "2 of 3 causal language model types"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_the_benchmarks_reports_open(program, file, figures, capsys):
    assert program.main(["--show", str(FOLDER / file)]) == 0
    assert figures in " ".join(capsys.readouterr().out.split())


@pytest.mark.compiler
@pytest.mark.filterwarnings("error::RuntimeWarning")
class TestTuningFiles:
    @pytest.fixture
    def use(self, monkeypatch, fresh_routes):
        """Puts a release's file in force, on the card that has its entries for an architecture."""

        def use(release, arch):
            entries = [entry for entry in read(release, "tuning.json")["plans"] if entry["arch"] == arch]
            card = tuning.Card(entries[0]["card"], Arch.parse(arch))
            monkeypatch.setenv("CUTEKERNELS_TUNING_FILE", str(FOLDER / release / "tuning.json"))
            monkeypatch.setattr(tuning, "card_of", lambda device: card)
            return entries

        return use

    def test_row_kernels_take_their_tiles(self, use):
        use("542703c", "sm_90")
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

    def test_each_entry_for_a_row_kernel_or_a_gemm_is_used(self, use):
        entries = [entry for entry in use("bf1af91", "sm_90") if not entry["tile"].get("library")]
        ops = ("gated_mlp", "fused_linear_cross_entropy", "moe_mlp")
        cases = [RMS_NORM.case(3, 1024), *(typical_case(OPS_BY_NAME[op], (40, 136, 392)) for op in ops)]
        plans = [plan for case in cases for launch in launches(case, "sm_90") for plan in launch]
        tiles = {tuple(plan.key): dataclasses.asdict(plan.tile) for plan in plans if plan.tuned}
        for entry in entries:
            stored = {name: value for name, value in entry["tile"].items() if (name, value) != ("stages", 0)}
            assert (
                tiles[entry["op"], entry["kernel"], entry["width"], entry["dtype"]].items() >= stored.items()
            )

    @staticmethod
    def forms(hidden, arch):
        return {
            call.form for call in explained(typical_case(OPS_BY_NAME["gated_mlp"], (40, hidden, 392)), arch)
        }

    def test_the_library_form_stays_where_it_won(self, use):
        use("bf1af91", "sm_90")
        assert (self.forms(264, "sm_90"), self.forms(272, "sm_90")) == ({"library"}, {"epilogue"})

    @pytest.mark.parametrize(("is_same_source", "form"), [(True, "epilogue"), (False, "library")])
    def test_blackwells_main_loop_is_on_only_under_its_stamp(self, is_same_source, form, use, monkeypatch):
        stamp = use("bf1af91", "sm_100")[-1]["stamp"]
        if is_same_source:
            monkeypatch.setattr(switch, "stamp_of", lambda kernel: stamp)
        with (
            contextlib.nullcontext() if is_same_source else pytest.warns(RuntimeWarning, match="has changed")
        ):
            assert self.forms(136, "sm_100") == {form}


def test_pickles_and_checkpoints_of_modules_give_the_same_results(release):
    for module, state, inputs, result in torch.load(FOLDER / release / "modules.pt", weights_only=False):
        assert module.state_dict().keys() == state.keys()
        module.load_state_dict(state)
        assert repr(module)
        with ck.use_backend("torch"), ck.testing.expect_native("torch"):
            torch.testing.assert_close(module(*inputs), result)


FUSED, MLP = "fused_linear_cross_entropy.loss", "gated_mlp.swiglu"
# For each model in a file, the records that it must leave beside those of its norms.
MODELS = {
    "542703c/models.pt": [{FUSED, "swiglu", "qk_norm"}, {FUSED, "geglu", "rope"}],
    "bf1af91/models.pt": [
        {FUSED, MLP, "linears.output", "qk_norm"},
        {FUSED, "gated_mlp.geglu", "linears.output", "rope"},
        {FUSED, MLP, "rope"},
    ],
    "bf1af91/models-lora.pt": [{FUSED, "gated_mlp.adapter", "linears.adapter", "linear.adapter", "rope"}],
    "bf1af91/models-experts.pt": [{FUSED, "moe_mlp.swiglu", "qk_norm"}, {FUSED, "moe_mlp.swiglu", "rope"}],
    "bf1af91/models-fp8.pt": [
        {FUSED, *(f"{op} in {precision}" for op in ("gated_mlp.down", "linears.output", "linear.output"))}
        for precision in ("fp8", "mxfp8")
    ],
    "bf1af91/models-wrapped.pt": [{FUSED, MLP, "rope"}],  # It has a forward on the instance.
    "bf1af91/models-trl.pt": [{MLP, "rope"}],  # Once reopened, it had no fused loss in bf1af91 either.
}


@pytest.mark.optional
@pytest.mark.parametrize("file", MODELS)
def test_pickles_of_patched_models_stay_patched(file):
    pytest.importorskip("transformers", "5.27")  # It wrote them.
    if "lora" in file:
        pytest.importorskip("peft", "0.22")
    entries = torch.load(FOLDER / file, weights_only=False)
    for (model, tokens, loss), ops in zip(entries, MODELS[file], strict=True):
        with ck.trace() as calls:
            torch.testing.assert_close(found := model(tokens, labels=tokens).loss, loss)
        ran = {f"{call.op} in {call.precision}" if call.precision else call.op for call in calls}
        assert ran >= {"rms_norm", "fused_add_rms_norm", *ops}
        found.backward()
        assert all(each.grad is not None for each in model.parameters() if each.requires_grad)
