"""The benchmark of jobs, on tiny models."""

import functools
import json
import math
import os
import re

import pytest

import cutekernels as ck
from bench import pretrained
from bench.jobs import chart
from bench.jobs.__main__ import main, race
from bench.jobs.contenders import CONTENDERS, Contender
from bench.jobs.table import ALL_JOBS, cut_to, is_hybrid
from bench.shapes import build
from cutekernels.cli.jobs import data, profile, training
from cutekernels.cli.jobs.results import disagreement
from cutekernels.cli.processes import Run, measure_apart

SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
TOWER = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "image_size": 28}
STOCK = {
    "job": "chat",
    "layers": 2,
    "contender": "stock",
    "tokens_per_second": 1234.0,
    "gibibytes": 1.0,
    "first_step_seconds": 2.0,
    "tokens": [10, 20],
    "losses": [4.0, 3.0],
    "gradient_norms": [1.0, 1.0],
    "random_adapters": False,
}


def tiny(name):
    job = cut_to(ALL_JOBS[name], 2)
    sizes = job.sizes | {key: size for key, size in SIZES.items() if key in job.sizes or "linear" in key}
    tower = job.tower and job.tower | TOWER
    return job._replace(sizes=sizes, prompt=5, answer=7, packed_row=job.packed_row and 64, tower=tower)


@pytest.fixture
def measure(monkeypatch, fresh_accelerate):
    for module in ("trl", "peft"):
        pytest.importorskip(module)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    ck.reset_summary()
    with ck.use_backend("auto"):  # Our contender sets the backend.
        yield lambda name, job: training.measure(CONTENDERS[name], job, "cpu", settling=1, timed=1)


@pytest.mark.optional
@pytest.mark.parametrize("name", ALL_JOBS)
def test_each_job_trains_as_stock(name, measure):
    stock, ours = measure("stock", tiny(name)), measure("cutekernels", tiny(name))
    assert disagreement(ours, stock) is None
    assert len(ours["losses"]) == 2
    assert ours["gradient_norms"][0] > 0
    assert ours["tokens_per_second"] == ours["tokens"][1] / ours["seconds"][1]
    head = "fused_linear_logprob" if ALL_JOBS[name].is_trls else "fused_linear_cross_entropy"
    assert head in ours["summary"]
    assert "fusion lost" not in ours["summary"]
    if is_hybrid(ALL_JOBS[name]):
        assert all(each in ours["summary"] for each in ("gated_delta_rule", "left out"))


@pytest.mark.optional
@pytest.mark.parametrize("name", ["trainer-full", "loop-lora"])
def test_a_job_without_trl_has_the_same_tokens_by_hand(name, measure):
    stock, by_hand = (training.measure(Contender(each), tiny(name), "cpu", 1, 1) for each in (False, True))
    assert disagreement(by_hand, stock) is None


@pytest.mark.optional
@pytest.mark.parametrize(
    ("name", "contender"), [("chat-lora", "cutekernels-least"), ("dpo-lora", "cutekernels")]
)
def test_a_job_in_nf4_trains_as_stock(name, contender, measure):
    pytest.importorskip("bitsandbytes")
    job = tiny(name)._replace(in_nf4=True)
    stock, ours = measure("stock", job), measure(contender, job)
    assert disagreement(ours, stock) is None
    assert "gated_mlp" in ours["summary"]
    assert "fusion lost" not in ours["summary"]


def test_nf4_needs_adapters(capsys):
    pytest.importorskip("trl")
    with pytest.raises(SystemExit, match="2"):
        main(["--nf4", "--job", "chat-full"])
    assert "--nf4 is for jobs with LoRA on text; got chat-full" in capsys.readouterr().err


@pytest.mark.optional
@pytest.mark.parametrize(("name", "samples"), [("chat-lora", 8 * 2), ("loop-lora", 6 * 3)])
def test_only_real_tokens_count(name, samples, measure):
    job = tiny(name)._replace(has_fixed_lengths=True)
    assert measure("stock", job)["tokens"] == [samples * (5 + 7)] * 2


@pytest.mark.optional
def test_a_race_reports_a_failure_and_goes_on():
    pytest.importorskip("trl")
    job = tiny("chat-full")
    failed, passed = race({"bad": job._replace(trainer="No"), "good": job}, ["stock"], "cpu", 1, 1, 600)
    assert "NoTrainer" in failed["error"]
    assert (passed["job"], passed["layers"], len(passed["losses"])) == ("good", 2, 2)


def test_a_process_that_dies_harms_no_other():
    runs = [Run(int, functools.partial(os._exit, 1)), Run(int, int)]
    assert list(measure_apart([], runs)) == ["its process died", 0]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"losses": [4.01], "tokens": [10]}, None),
        ({"tokens": [10, 21]}, "other batches"),
        ({"losses": [4.0, 3.1]}, "loss 3.100 against 3.000 at step 2"),
        ({"losses": [math.nan, 3.0]}, "loss nan against 4.000 at step 1"),
        ({"gradient_norms": [1.1]}, "first gradient norm 1.1 against 1"),
        ({"gradient_norms": [1.1], "random_adapters": True}, None),
        ({"gradient_norms": [0.5], "random_adapters": True}, "first gradient norm 0.5 against 1"),
    ],
)
def test_agreement(change, why):
    assert disagreement(STOCK | change, STOCK) == why


def test_overlapping_launches_count_once():
    spans = [(0, 4, "nvjet_tst"), (2, 6, "cutekernels_rope"), (3, 5, "Memcpy"), (8, 10, "cutlass_flash_fwd")]
    found = profile.divide([profile.Launch(a * 10**6, b * 10**6, n) for a, b, n in spans], 14 * 10**6, 2)
    taken = {kind: milliseconds for kind, milliseconds in found["kinds"].items() if milliseconds}
    assert taken == {"library matmuls": 2, "our kernels": 1, "attention": 1, "idle": 3}


def test_marks_bound_each_pass():
    kernels = [(2, 5, "gemm"), (6, 7, "between"), (9, 10, "gemm"), (10, 12, "gemm")]
    spans = kernels + [(at, at, "spin_kernel") for at in (1, 5, 8, 14)]
    found = profile.divide([profile.Launch(a * 10**6, b * 10**6, n) for a, b, n in spans], 14 * 10**6, 1)
    assert found["passes"] == [(3, 4), (3, 6)]


def test_a_report_opens(tmp_path, capsys):
    found = profile.divide([profile.Launch(0, 2 * 10**6, "gemm")], 9 * 10**6, 1)
    ours = {"contender": "cutekernels", "summary": "what ran", "profile": found}
    jobs = [STOCK, STOCK | ours, {"job": "chat", "layers": 2, "contender": "liger", "error": "no"}]
    path = tmp_path / "jobs.json"
    path.write_text(json.dumps({"format": 1, "card": "GPU", "versions": {}, "jobs": jobs}))
    assert main(["--show", str(path)]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "| cutekernels | 1,234 | 1.00 | 2.0 | 4.000 | 3.000 | yes |" in output
    assert all(
        text in output for text in ("| cutekernels | 2.0 |", "| 7.0 |", "what ran", "liger failed chat: no")
    )


def write_report(path, figures):
    """From the tokens a second and the peak of each job's contenders."""
    jobs = [
        STOCK | {"job": job, "contender": name, "tokens_per_second": speed, "gibibytes": peak}
        for job, contenders in figures.items()
        for name, (speed, peak) in contenders.items()
    ]
    jobs.append({"job": "chat", "layers": 2, "contender": "torch.compile", "error": "no"})
    path.write_text(json.dumps({"format": 1, "card": "GPU", "versions": {}, "jobs": jobs}))
    return str(path)


RACED = {
    "chat": {
        "cutekernels": (8000, 9),
        "cutekernels-least": (1500, 3),
        "cutekernels-fp8": (9999, 9),
        "stock": (1000, 4),
        "unsloth": (2000, 2),
        "liger-by-hand": (4000, 8),
        "liger-fla-by-hand": (10_000, 7),
    },
    "long": {"cutekernels": (9000, 9), "stock": (1000, 4)},
}


def test_the_standings_take_the_best_peers_and_name_each_defeat(tmp_path, capsys):
    assert main(["--show", write_report(tmp_path / "jobs.json", RACED)]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "| chat | 4.00 (unsloth) | 0.80 (liger-fla-by-hand) | 0.75 (unsloth) |" in output
    assert "| long | 9.00 (stock) | - | - | | geometric mean | 6.00 | 0.80 | 0.75 |" in output
    assert re.findall(r"In \w+, \S+ \w+", output) == [
        "In chat, cutekernels has",
        "In chat, cutekernels-least has",
        "In chat, cutekernels-least peaks",
    ]


def test_the_chart_has_each_bars_fastest_contender(tmp_path):
    pytest.importorskip("matplotlib")
    assert chart.main([write_report(tmp_path / "jobs.json", RACED), str(tmp_path / "jobs.svg")]) == 0
    texts = set(re.findall(r">([^<]+)</text>", (tmp_path / "jobs.svg").read_text()))
    assert texts >= {"chat", "long", "Liger-Kernel, by hand", "10,000", "7.0", "1,500"}
    assert texts.isdisjoint({"4,000", "9,999", "torch.compile"})


@pytest.mark.parametrize(("speed", "status"), [(1233.0, 1), (1235.0, 0)])
def test_a_run_fails_if_we_are_slower_than_stock(speed, status, tmp_path, monkeypatch, capsys):
    for module in ("trl", "peft"):
        pytest.importorskip(module)
    entries = STOCK, STOCK | {"contender": "cutekernels", "tokens_per_second": speed}
    monkeypatch.setattr("bench.jobs.__main__.race", lambda *args: entries)
    monkeypatch.setattr("bench.report.check_gpu", lambda parser: None)
    monkeypatch.setattr(
        "bench.report.describe_run", lambda steps: {"format": 1, "card": "GPU", "versions": {}}
    )
    assert main(["--json", str(tmp_path / "jobs.json")]) == status
    assert ("slower than stock in chat: 1,233 against 1,234" in capsys.readouterr().out) == bool(status)


@pytest.mark.parametrize("flag", ["--steps", "--settle", "--layers", "--timeout"])
def test_a_count_must_be_positive(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([flag, "0"])
    assert f"{flag} must be at least 1" in capsys.readouterr().err


@pytest.mark.optional
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_pretrained_run_fails_if_the_patch_changes_its_losses(
    is_wrong, measure, tmp_path, monkeypatch, capsys
):
    job = tiny("chat-full")
    build(job.sizes, job.dtype, "cpu").save_pretrained(tmp_path)
    data.tokenizer(job).save_pretrained(tmp_path)
    if is_wrong:
        monkeypatch.setattr(ck, "patch", lambda trainer: trainer.model.model.norm.weight.data.mul_(20))
    assert pretrained.main(["--model", str(tmp_path), "--steps", "2"]) == is_wrong
    assert ("fused_linear_logprob" in capsys.readouterr().out) != is_wrong
