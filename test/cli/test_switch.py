"""The switch of Blackwell's main loop: `check` tries it, and `tune` turns it on."""

import dataclasses
import functools
import json
import warnings

import pytest
import torch

import cutekernels as ck
from cutekernels import _source
from cutekernels.cli import contests, trial, workers
from cutekernels.cli.arguments import Recipe
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import tuning
from cutekernels.engines.cute.gemm import switch
from cutekernels.engines.cute.gemm.heuristics import LOOPS
from cutekernels.testing.borrowed_plans import plans_for
from cutekernels.testing.builds import explained

CALL = "--op gated_mlp --shape 300x136x392"
TUNE, CHECK = f"tune {CALL} --candidates 1 --workers 1", f"check {CALL} --workers 1"


def forms(op="gated_mlp", hidden=136, device="cpu", **options):
    """Of the forward pass and the backward pass."""
    case = Recipe(op, (300, hidden, 392), torch.bfloat16, options).case
    with ck.use_backend("nvidia-cutedsl", strict=True), ck.trace() as calls:
        case.op.function(**case.arguments(device)).sum().backward()
    return [next(call.form for call in calls if call.phase == phase) for phase in ("forward", "backward")]


def winning(monkeypatch, library):
    def race(contest):
        return {tile: 1.0 + (getattr(tile, "library", library) != library) for tile in contest.tiles}

    monkeypatch.setattr(contests, "_race", race)


@pytest.fixture
def blackwell(pretend_card, monkeypatch, tuning_file):
    """A pretend one, whose trial is short and runs in this process."""
    monkeypatch.setattr(workers, "run_apart", lambda job, jobs, *rest: workers.run_all(job, jobs, 1, ""))
    for module in (trial, contests):
        monkeypatch.setattr(module, "compile_all", lambda launches, *args: [None] * len(launches))
    short = [recipe._replace(shape=(40, 24, 56)) for recipe in trial._LONG]
    monkeypatch.setattr(trial, "usual_sources", lambda ops, *rest: [each for each in short if each.op in ops])
    winning(monkeypatch, library=False)
    return pretend_card("sm_100")


@pytest.mark.compiler
class TestOnAPretendCard:
    def test_check_tries_it_and_leaves_it_off(self, command, blackwell, tuning_file):
        report = command(f"{CHECK} --json")
        assert {path["plan"].count("2-CTA") for path in report["cells"][0]["paths"]} == {0}
        tiles = [cell["gemms"][0].partition("tile=")[2].split()[0] for cell in report["main_loop"]["cells"]]
        assert (tiles, report["main_loop"]["passed"]) == (["128x256", "128x128"], True)
        assert (forms(), tuning_file.exists()) == (["library"] * 2, False)
        assert "run `cutekernels tune --model NAME`" in command("doctor --json")["form"]
        assert "tune --op gated_mlp --shape 8192x136x392`" in json.dumps(command(f"explain {CALL} --json"))

    def test_tune_turns_it_on_for_that_case_alone_and_off_again(self, command, blackwell, tuning_file):
        report = command(f"{TUNE} --json")
        assert "on for the 2 of 2 kernels" in report["verdict"]
        assert (forms(), forms(hidden=144)) == (["epilogue"] * 2, ["library"] * 2)
        assert "linear.activate) at width 136" in command("doctor --json")["form"]
        assert "--main-loop-off" in command(f"explain {CALL}").out
        assert command(f"{CHECK} --json")["cells"][0]["paths"][0]["tuned"]
        assert command("tune --main-loop-off --json")["removed"] == 2
        assert (forms(), len(tuning.read(tuning_file).tiles)) == (["library"] * 2, len(report["plans"]))

    @pytest.mark.parametrize("changed", ["source", "nvidia-cutlass-dsl", "card", "stamp"])
    def test_it_is_off_with_anything_else(self, changed, command, blackwell, tuning_file):
        command(TUNE)
        document = json.loads(tuning_file.read_text())
        for entry in (entry for entry in document["plans"] if "stamp" in entry):
            assert changed in entry or changed in entry["stamp"]
            (entry if changed in entry else entry["stamp"])[changed] = {} if changed == "stamp" else "another"
        tuning_file.write_text(json.dumps(document))
        tuning._loaded.cache_clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert forms() == forms() == ["library"] * 2
        assert sum("has changed since it passed" in str(each.message) for each in caught) == (
            changed != "card"
        )
        assert ("has changed since it passed" in command("doctor --json")["form"]) == (changed != "card")

    @pytest.mark.parametrize(
        ("module", "added", "lapses"),
        [
            ("engines.cute.gemm.sm100", "x = 1", True),
            ("engines.cute.gemm.heuristics", "x = 1", True),
            ("engines.cute.ptx", "x = 1", True),
            ("ops.linear.nvidia_cutedsl", "x = 1", True),
            ("engines.cute.gemm.sm100", '"""Words."""  # And more.', False),
            ("ops.linear_loss.nvidia_cutedsl", "x = 1", False),
            ("engines.cute.row.reduce", "x = 1", False),
            ("dispatch.records", "x = 1", False),
            ("integrations.patching", "x = 1", False),
        ],
    )
    def test_a_pass_lasts_until_its_kernel_changes(self, module, added, lapses, monkeypatch):
        from cutekernels.ops.linear.nvidia_cutedsl import activate

        before, file = switch.stamp_of(activate), _source._MODULES[name := f"cutekernels.{module}"]
        monkeypatch.setitem(_source._MODULES, name, file._replace(text=file.text + added.encode()))
        monkeypatch.setattr(_source, "fingerprint_of_code", _source.fingerprint_of_code.__wrapped__)
        assert (switch.stamp_of.__wrapped__(activate) != before) == lapses

    def test_a_models_set_up_is_one_command(self, command, blackwell, model_folder):
        line = f"--model {model_folder} --shape 2x32"
        assert f"run `cutekernels tune --model {model_folder}`" in command(f"explain {line}").out
        report = command(f"tune {line} --candidates 1 --workers 1 --json")
        ops = {plan["op"].partition(".")[0] for plan in report["main_loop"]["plans"] if not plan["problem"]}
        assert ops == {"gated_mlp", "fused_linear_cross_entropy", "fused_linear_logprob"}
        assert "cutekernels tune --model" not in command(f"explain {line}").out

    @pytest.mark.parametrize("library", [False, True])
    @pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
    def test_a_loss_whose_backward_pass_has_no_product_passes_in_either_form(
        self, arch, library, command, blackwell, pretend_card, monkeypatch
    ):
        pretend_card(arch)
        winning(monkeypatch, library)
        op = "fused_linear_cross_entropy"
        assert "FAILED" not in command(TUNE.replace("gated_mlp", op).replace("dates 1", "dates 2")).out
        assert forms(op) == ["library" if library else "epilogue"] * 2

    def test_an_entry_that_never_passed_turns_nothing_on(self, command, blackwell):
        for plan in command(f"{TUNE} --json")["main_loop"]["plans"]:
            key = tuning.Key(*(plan[name] for name in tuning.Key._fields))
            tuning.store(blackwell, key, contests.KERNELS[key.kernel].candidates(key, blackwell.arch)[0])
        assert forms() == ["library"] * 2

    def test_where_it_is_slower_only_batch_invariance_takes_it(self, command, blackwell, monkeypatch):
        op = "fused_linear_logprob"
        with pytest.raises(ValueError, match=r"batch_invariant=True .* is off until `cutekernels tune"):
            forms(op, batch_invariant=True)
        winning(monkeypatch, library=True)
        assert "on for the 0 of 1 " in command(TUNE.replace("gated_mlp", op)).out.replace("\n", " ")
        assert (forms(op), forms(op, batch_invariant=True)) == (["library"] * 2, ["epilogue"] * 2)

    @pytest.mark.parametrize("rows", [40, 300], ids=["in the trial", "at the user's shape"])
    def test_a_wrong_one_stays_off_and_fails_nothing_else(self, rows, command, blackwell, plant, tuning_file):
        def tamper(t):
            if hasattr(t, "gate_weight") and len(t.x) == rows:
                t.y.mul_(1.1)

        plant("nvidia-cutedsl", "forward", tamper=tamper)
        report = command(f"{TUNE} --json")
        assert (report["passed"], report["main_loop"]["passed"]) == (True, False)
        stored = tuning.read(tuning_file)
        assert (len(stored.tiles), stored.stamps, forms()) == (len(report["plans"]), {}, ["library"] * 2)
        if rows == 300:
            shown = command(CHECK).out
            facts = "FAILED gated_mlp", "against float64", "tile=128x256", blackwell.name, report["source"]
            assert [each for each in facts if each not in shown] == []

    def test_the_usual_trial_has_every_epilogue_and_every_kind_of_step(self):
        sources, setting = trial.usual_sources(ck.__all__, Arch(10, 0)), trial.Setting("", "", True, None)
        found = (trial._launches(trial.Attempt(each, 256), setting, Arch(10, 0)) for each in sources)
        plans = [plan for own in found for plan, *_ in own if isinstance(plan, trial.GemmPlan)]
        assert len({plan.kernel for plan in plans}) == 4
        assert {plan.dtype for plan in plans} == {torch.bfloat16, torch.float16}
        for trait in ("thin_terms", "stores", "selective"):
            assert {getattr(plan.traits, trait) for plan in plans} == {False, True}

    @pytest.mark.parametrize("columns", trial.TWO_CTA_COLUMNS)
    def test_no_cell_would_fail_its_trial_for_taking_another_form(self, columns):
        for source in trial.usual_sources(ck.__all__, Arch(10, 0), every=True):
            case = trial.case_of(source, gradients=False)
            with trial.on_trial(columns):
                taken = {call.form for call in explained(case, "sm_100") if call.op.startswith(case.op.name)}
            assert taken == {case.form("forward", "sm_100", is_on=True)}, case

    @pytest.mark.parametrize("name", ["sm_103", "sm_110", "sm_120"])
    def test_only_two_architectures_have_it_and_not_for_experts(self, name):
        for recipe in (*trial._LONG, trial._LONG[0]._replace(op="moe_mlp")):
            found = trial._launches(
                trial.Attempt(recipe, 256), trial.Setting("", "", True, None), Arch.parse(name)
            )
            assert bool(trial._gemms(found)) == (name == "sm_103" and recipe.op != "moe_mlp")


def test_nothing_runs_apart_after_a_hang():
    jobs = ["1", "__import__('time').sleep(600)", "2"]
    assert workers.run_apart(eval, jobs, "", 1) == [1, ("no result in 1 s, so a kernel may have hung",)]


@pytest.fixture
def with_blackwells_plans(tuning_file):
    if Arch(*torch.cuda.get_device_capability()) not in LOOPS:
        pytest.skip("this card has neither the main loop nor its twin")
    with plans_for(None if torch.cuda.get_device_capability()[0] == 10 else Arch(10, 0)):
        yield "" if torch.cuda.get_device_capability()[0] == 10 else "--plans-for sm_100"


@pytest.mark.gpu
@pytest.mark.optional
class TestOnThisCard:
    def test_a_sound_one_passes_and_is_turned_on(self, command, with_blackwells_plans, tuning_file):
        report = command(f"{TUNE} --json")["main_loop"]
        assert (report["passed"], len(report["plans"])) == (True, 2), report
        for (card, key), fields in tuning.read(tuning_file).tiles.items():
            if (card, key) in tuning.read(tuning_file).stamps:  # The twin may have been the slower.
                tile = dataclasses.replace(contests.Tile(**fields), library=False)
                tuning.store(card, key, tile, switch.stamp_of(contests.KERNELS[key.kernel]))
        assert forms(device="cuda") == ["epilogue"] * 2

    @pytest.mark.parametrize("line", [CHECK, TUNE], ids=["check", "tune"])
    @pytest.mark.parametrize(("fault", "problem"), [("wrong", "against float64"), ("hang", "may have hung")])
    def test_a_planted_one_stays_off(
        self, fault, problem, line, command, with_blackwells_plans, monkeypatch, tmp_path
    ):
        import planted

        monkeypatch.setattr(trial, "_examine", functools.partial(planted.examine, fault, tmp_path / "ready"))
        monkeypatch.setattr(
            trial, "usual_sources", lambda *args: [trial._LONG[0]._replace(shape=(300, 136, 392))]
        )
        monkeypatch.setattr(trial, "SECONDS", 30 if fault == "hang" else 120)
        report = command(f"{line} {with_blackwells_plans * (line == CHECK)} --json")
        assert (report["passed"], report["main_loop"]["passed"]) == (True, False)
        assert problem in report["main_loop"]["cells"][0]["problem"]
        assert (tmp_path / "ready").exists()
        assert forms(device="cuda") == ["library"] * 2
