"""A sample of the census, and the documents that are drawn from it."""

import json
import re

import pytest
import torch

from bench.census import __main__ as census
from bench.census.count import count
from bench.publish import DOCS
from bench.stored import RESULTS

CENSUS = RESULTS / "census.json"
STORED = {entry["type"]: entry for entry in json.loads(CENSUS.read_text())["census"]}
VERSIONS = json.loads(CENSUS.read_text())["versions"]
NORMS, FUSED = {"rms_norm", "fused_add_rms_norm"}, {"fused_linear_cross_entropy"}
DELTA_NET = {"causal_conv1d", "delta_gates", "gated_delta_rule", "gated_rms_norm", "sigmoid_gate"}
# Among them are all the styles of norm and rotation.
SAMPLE = {
    "cohere2": {"layer_norm", "rope", "gated_mlp"},
    "deepseek_v2": NORMS | {"rope", "gated_mlp", "moe_mlp"},
    "deepseek_v3": NORMS | {"rope", "gated_mlp", "moe_mlp"},
    "falcon_h1": NORMS | {"rope", "swiglu"},
    "gemma4_text": {"rms_norm", "fused_add_rms_norm", "rope", "gated_mlp"},
    "glm4": NORMS | {"rope", "gated_mlp"},
    "gpt_oss": NORMS | {"rope", "moe_mlp"},
    "gptj": {"layer_norm", "rope"},
    "granite": NORMS | {"rope", "gated_mlp"},
    "llama4_text": NORMS | {"rope", "gated_mlp"},
    "mixtral": NORMS | {"rope", "moe_mlp"},
    "nanochat": NORMS | {"rope"},
    "nemotron": {"layer_norm", "rope"},
    "olmo": {"layer_norm", "rope", "gated_mlp"},
    "olmo3": {"rms_norm", "rope", "gated_mlp"},
    "qwen2_5_vl": NORMS | {"rope", "gated_mlp"},
    "qwen3_5_text": NORMS | DELTA_NET | {"qk_norm", "gated_mlp"},
    "qwen3_moe": NORMS | {"qk_norm", "moe_mlp"},
    "smollm3": NORMS | {"rope", "gated_mlp"},
}


@pytest.mark.parametrize("name", SAMPLE)
def test_a_family_keeps_its_results_and_runs_its_ops(name, model_target):
    transformers = pytest.importorskip("transformers")
    entry = count(
        name, model_target.device, torch.bfloat16 if model_target.device == "cuda" else torch.float32
    )
    assert entry["outcome"] == "verified", entry["problem"]
    assert set(entry["ops"]) - {"linears", "attention"} == SAMPLE[name] | FUSED
    if name != "gptj" or transformers.__version__ == VERSIONS["transformers"]:  # Its attention has changed.
        assert (entry["parts"], entry["ops"]) == (STORED[name]["parts"], STORED[name]["ops"])


def test_each_of_ligers_types_gets_the_loss_its_norms_and_its_dense_mlps():
    for name in census.LIGER_TYPES.split():
        entry = STORED[name]
        assert (entry["outcome"], entry["parts"]["loss"]) == ("verified", "yes"), name
        assert entry["parts"]["mlp"] in ("yes", "-"), name
        assert entry["parts"]["norm"] == "yes", name


def test_most_causal_types_are_unpadded():
    verified = (each for each in STORED.values() if each["causal"] and each["outcome"] == "verified")
    assert sum(each["parts"]["unpad"] == "yes" for each in verified) >= 120


def test_the_manual_has_the_table_and_the_totals_of_the_stored_census(capsys):
    assert census.main(["--show", str(CENSUS), "--well-known"]) == 0
    _, *lines = (line.strip() for line in capsys.readouterr().out.splitlines())
    page = " ".join((DOCS / "models.md").read_text().split())
    for line in lines:
        assert re.sub("-{3,}", "---", " ".join(line.split())) in page
    assert len(lines) > len(census.WELL_KNOWN.split())


def test_a_run_writes_a_report_that_opens(tmp_path, capsys):
    pytest.importorskip("transformers")
    assert census.main(["--type", "gpt2", "bart", "--json", str(tmp_path / "census.json")]) == 0
    output = capsys.readouterr().out
    assert "1 of 2 causal language model types get the fused loss" in output
    assert "bart: BartForCausalLM: its forward does not call loss_function" in output
