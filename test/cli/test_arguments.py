"""What people type, and `explain`."""

import pytest

import cutekernels as ck


@pytest.mark.compiler
@pytest.mark.parametrize(
    "flags",
    [
        "--shape 4096x8192 --dtype bf16 --arch sm_100",
        "--shape 4096,8192 --dtype bfloat16 --arch sm100a",
        "--shape 4096×8192 --dtype torch.bfloat16 --arch 10.0",
        "--shape 4096X8192",
        "--shape '4096 8192' --arch B200",
        "--shape '(4096, 8192)' --arch 100",
        "--shape '4 096 x 8 192' --op RMS-Norm",
    ],
)
def test_every_spelling_means_the_same(command, no_gpu, flags):
    report = command(f"explain --op rms_norm {flags} --json")
    assert (report["format"], report["command"], report["target"]) == (1, "explain", "sm_100")
    assert [(call["phase"], call["backend"]) for call in report["calls"]] == [
        ("forward", "nvidia-cutedsl"),
        ("backward", "nvidia-cutedsl"),
    ]
    assert (report["calls"][0]["shapes"][0], report["calls"][0]["dtypes"][0]) == ([4096, 8192], "bfloat16")


@pytest.mark.compiler
def test_explain_shows_plans_options_and_fallbacks(command):
    line = "explain --op fused_linear_cross_entropy --shape 64x256x32000 --arch sm_120 --json"
    calls = command(f"{line} --option softcap=30 reduction=none")["calls"]
    assert (calls[0]["backend"], calls[0]["shapes"]) == ("cublas", [[64, 256], [256, 32000]])
    assert calls[1]["plan"]["constants"]["capped"]
    shown = command("explain --op rms_norm --shape 2x600000 --arch sm_100").out
    assert "row of 600000 elements exceeds" in " ".join(shown.split())
    assert "2 of these 2 calls would fall back" in shown


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("", "required"),
        ("train", "'train'"),
        ("explain --op rms_norm", "--shape"),
        ("explain --op conv --shape 4x8", "'conv'"),
        ("explain --op rms_norm --shape 4x", "'4x'"),
        ("explain --op rms_norm --shape 8,192x4,096", "thousands"),
        ("explain --op rms_norm --shape 8,192x128", "thousands"),
        ("explain --op rms_norm --shape 4,096", "thousands"),
        ("explain --op rms_norm --shape '8 192'", "thousands"),
        ("explain --op rms_norm --shape 4x0", "'4x0'"),
        ("explain --op rms_norm --shape 999999999999x999999999999", "999999999999x"),
        ("explain --op rms_norm --shape 4x8 --dtype int8", "'int8'"),
        ("explain --op rms_norm --shape 4x8 --arch blackwell", "'blackwell'"),
        ("explain --op rms_norm --shape 4x8 --option colour=red", "colour"),
        ("explain --op rms_norm --shape 4x8 --option eps=-1", "eps"),
        ("explain --op rms_norm --shape 4x8 --option eps", "'eps'"),
        ("explain --op rope --shape 4x8", "heads"),
        ("explain --op rope --shape 1x2x3x4 --option unsqueeze_dim=7", "rope"),
        ("explain --op fused_linear_jsd --shape 4x8", "vocabulary"),
        ("check --backend cuda", "'cuda'"),
        ("check --workers 0", "--workers"),
        ("check --all --shape 4x8", "--all"),
        ("check --backend torch --plans-for sm_100", "--plans-for"),
        ("compile --op rms_norm", "--arch"),
        ("tune --shape -4x8", "--shape"),
        ("doctor --verbose", "--verbose"),
    ],
)
def test_a_mistake_gets_one_line(command, no_gpu, line, named):
    result = command(line, status=2)
    [message] = result.err.splitlines()
    assert named in message
    assert not result.out


def test_the_version(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command("--version")
    assert capsys.readouterr().out == f"cutekernels {ck.__version__}\n"


@pytest.mark.parametrize("name", ["triton", "CuteDSL", "NVIDIA-Triton"])
def test_a_backends_short_name(command, no_gpu, name):
    assert (
        f"nothing ran on nvidia-{name.lower().removeprefix('nvidia-')}"
        in command(f"check --backend {name}", status=1).out
    )


def test_a_bad_variable_gets_one_line_and_is_a_problem_for_doctor(python):
    script = """
        from cutekernels.cli import main
        print("statuses", main(["explain", "--op", "rms_norm", "--shape", "4x8"]), main(["doctor"]))
    """
    lines = python(script, CUTEKERNELS_STRICT="maybe")().splitlines()
    mistake = "CUTEKERNELS_STRICT must be 1, 0, true or false; got 'maybe'"
    assert {f"cutekernels: {mistake}", mistake, "statuses 2 1"} <= set(lines)


@pytest.mark.compiler
def test_every_report_prints_in_80_columns_of_ascii(python, tmp_path):
    script = """
        from cutekernels.cli import main
        assert main("explain --op fused_linear_cross_entropy qk_norm --shape 4x32x2048x128".split()) == 0
        assert main("check --backend torch --op geglu --dtype fp16 --workers 1 --verbose".split()) == 0
        main(["doctor"])
    """
    output = python(
        script, PYTHONIOENCODING="ascii", COLUMNS="80", CUTEKERNELS_CACHE_DIR=str(tmp_path / "caf\xe9")
    )()
    assert "Calls will" in output
    tables = [line for line in output.splitlines() if "  " in line.strip() and "\\xe9" not in line]
    assert max(map(len, tables)) <= 80


@pytest.mark.compiler
@pytest.mark.parametrize("name", ["explain", "compile"])
def test_a_precision_that_the_architecture_lacks(name, command):
    line = f"{name} --op linear --shape 64x64x64 --arch H100 --option precision=mxfp8"
    assert "sm_90 has only None and 'fp8'" in command(line, status=2).err
