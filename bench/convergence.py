"""Train a small Llama on real text in bf16 and in 8 bits, ours and torchao's, and compare held-out losses."""

import argparse
import importlib.util
import math
import multiprocessing
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import cutekernels as ck
from bench import report, stored
from bench.step.training import convert_with_torchao
from cutekernels.core.precision import PRECISIONS
from cutekernels.dispatch.arch import Arch, arch_of
from cutekernels.engines.blas.scaled import precisions_of
from cutekernels.testing.borrowed_plans import plans_for

USUAL, PEER = "bf16", "torchao-rowwise"
MODEL = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8}
BATCH, LENGTH = 32, 512
PEAK_RATE, WARM_UP = 1e-3, 0.1  # The latter is a share of the steps.
HELD_OUT_BATCHES, EVALUATIONS = 8, 10


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.convergence", description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the text; default: 0")
    report.declare_files(parser, "convergence.json")
    args = parser.parse_args(argv)
    if args.show:
        show(stored.open_or_exit(parser, args.show, "curves"))
        return 0
    if args.steps < EVALUATIONS:
        parser.error(f"--steps must be at least {EVALUATIONS}; got {args.steps}")
    report.check_destination(parser, args.json)
    report.check_gpu(parser)

    names = [USUAL, *PRECISIONS, *[PEER] * bool(importlib.util.find_spec("torchao"))]
    with ProcessPoolExecutor(len(names), multiprocessing.get_context("spawn")) as pool:
        curves = [pool.submit(train, name, args.steps, args.seed, "cuda") for name in names]
    results = report.describe_run(args.steps)
    results |= {"seed": args.seed, "curves": [each.result() for each in curves]}
    report.save(results, args.json)
    show(results)
    return 0


def passages() -> Tensor:
    """The bytes of the top-level modules of Python's standard library, which are code and English."""
    text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    return torch.frombuffer(bytearray(text[: len(text) // LENGTH * LENGTH]), dtype=torch.uint8).view(
        -1, LENGTH
    )


def train(name: str, steps: int, seed: int, device: str) -> dict[str, Any]:
    """The weights are fp32, under bf16 autocast. All runs start alike and see the same batches."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **MODEL)).to(device)
    text = (text := passages())[torch.randperm(len(text))].to(device).long()
    held_out, seen = text.tensor_split([HELD_OUT_BATCHES * BATCH])
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / (WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2),
    )

    def loss_on(tokens: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16):
            return model(input_ids=tokens, labels=tokens).loss

    arch, precision, losses = arch_of(torch.device(device)), name if name in PRECISIONS else None, {}
    if name == PEER:
        convert_with_torchao("rowwise", model)
    dequantised = bool(precision) and not (arch and precision in precisions_of(arch))
    with plans_for(Arch(10, 0) if dequantised else None):
        ck.patch(model, mlp=name != PEER, projections=name != PEER, precision=precision)
        for step, rows in enumerate(torch.randint(len(seen), (steps, BATCH)).to(device), 1):
            loss_on(seen[rows]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if step % (steps // EVALUATIONS) == 0:
                with torch.no_grad():
                    losses[step] = float(torch.stack(list(map(loss_on, held_out.split(BATCH)))).mean())
    return {"precision": name, "dequantised": dequantised, "losses": losses}


def show(results: report.Report) -> None:
    console, (usual, *others) = report.terminal(), results["curves"]
    console.print(report.heading(results))
    names = (each["precision"] + ", dequantised" * each["dequantised"] for each in others)
    table = report.table("step", usual["precision"], *names)
    for step, loss in usual["losses"].items():
        rest = (each["losses"].get(step, math.nan) for each in others)
        table.add_row(str(step), f"{loss:.4f}", *(f"{each:.4f} ({each / loss - 1:+.1%})" for each in rest))
    console.print(table)


if __name__ == "__main__":
    sys.exit(main())
