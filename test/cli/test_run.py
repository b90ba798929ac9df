"""`cutekernels run`."""

import json
import os
import subprocess
import sys

import pytest

SHOWS = """
import json, os, sys
names = "CUTEKERNELS_BACKEND", "CUTEKERNELS_STRICT", "CUTEKERNELS_RUN", "HIDDEN"
print(json.dumps([__name__, sys.argv[1:], "torch" in sys.modules, *map(os.environ.get, names)]))
sys.exit(7)
"""
TRAINS = """
import json, sys, torch, transformers
import cutekernels as ck

def train(edit, again=False):
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=48, vocab_size=64, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2))
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(64, (16, 9))]
    args = transformers.TrainingArguments(sys.argv[1], max_steps=2, save_strategy="no", use_cpu=True)
    trainer = transformers.Trainer(model, args, train_dataset=rows)
    edit(trainer)
    if again:
        trainer.train()
        trainer = transformers.Trainer(model, args, train_dataset=rows)
    ck.reset_summary()
    return trainer.train().training_loss, sorted({path.op for path in ck.summary()}), ck.summary().layers

edits = id, lambda trainer: ck.patch(trainer, memory="least"), lambda trainer: ck.patch(trainer, mlp=False)
json.dump([*map(train, edits), train(id, again=True)], open(f"{sys.argv[1]}/found.json", "w"))
"""


@pytest.fixture
def run(tmp_path):
    def start(*words, **variables):
        line = [sys.executable, "-m", "cutekernels", "run", *map(str, words)]
        paths = os.pathsep.join([str(tmp_path), *sys.path])
        variables = os.environ | {"PYTHONPATH": paths, "TMPDIR": str(tmp_path)} | variables
        return subprocess.run(line, capture_output=True, text=True, env=variables, cwd=tmp_path, check=False)

    return start


@pytest.mark.parametrize("words", [["shows.py"], ["-m", "shows"]], ids=["file", "module"])
def test_a_script_runs_as_python_would_run_it(words, run, tmp_path):
    (tmp_path / "shows.py").write_text(SHOWS)
    (tmp_path / "sitecustomize.py").write_text(
        "import os; os.environ['HIDDEN'] = str(os.environ.get('CUTEKERNELS_STRICT'))"
    )
    own = ["--strict", "-m", "--", "--json", "-h", "--ver", "two words"]
    ended = run("--backend", "Triton", "--strict", "--memory", "22.5 GiB", "--precision", "FP8", *words, *own)
    *found, settings, hidden = json.loads(ended.stdout)
    assert (ended.returncode, found, hidden) == (7, ["__main__", own, False, "nvidia-triton", "1"], "1")
    assert json.loads(settings)["patch"] == {"precision": "fp8", "memory": 22.5}
    assert ended.stderr.count("nothing was patched") == 1
    assert not [*tmp_path.glob("cutekernels-*")]


def test_a_trainer_that_a_launcher_starts_trains_as_the_edited_one(run, tmp_path):
    pytest.importorskip("accelerate")
    (tmp_path / "trains.py").write_text(TRAINS)
    launcher = (
        "import glob, subprocess, sys; "
        "sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]) or len(glob.glob('cutekernels-*')))"
    )
    ended = run(
        "--backend", "torch", "--strict", "--memory", "least", "python", "-c", launcher, "trains.py", tmp_path
    )
    assert ended.returncode == 0, ended.stderr
    unedited, edited, chosen, second = json.loads((tmp_path / "found.json").read_text())
    assert unedited == edited
    assert "gated_mlp.down" in {*edited[1]} - {*chosen[1]}
    assert (ended.stderr.count("adamw.step"), "nothing was patched" in ended.stderr) == (5, False)
    assert second[1] == edited[1]


def test_a_program_that_is_not_python_runs_as_itself(run, tmp_path):
    (tmp_path / "train.sh").write_text("#!/bin/sh\nexit $1\n")
    (tmp_path / "train.sh").chmod(0o755)
    assert run("./train.sh", 5).returncode == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required: SCRIPT"),
        ("nowhere.py", "no file or command 'nowhere.py'"),
        ("--memory 24000 x.py", "--memory: must be auto, stock, least, or a limit in GiB"),
        ("--memory 22,5 x.py", "got '22,5'"),
        ("--precision int8 x.py", "--precision: invalid choice"),
        ("--backend fast x.py", "--backend: must be one of"),
    ],
)
def test_mistakes_get_one_line(words, message, command):
    [line] = command(f"run {words}", status=2).err.splitlines()
    assert message in line
