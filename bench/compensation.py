"""Fine-tune a pretrained model with fp32 weights, with plain bf16 ones, and with compensated bf16 ones."""

import argparse
import sys
from pathlib import Path

import torch
from torch import Tensor

import cutekernels as ck
from bench import report

RUNS = {
    "fp32": (torch.float32, False),
    "bf16": (torch.bfloat16, False),
    "bf16, compensated": (torch.bfloat16, True),
}
_TEXT = Path(__file__).parent.parent / "LICENSE"
_BATCH, _LENGTH, _RATE = 2, 64, 2e-5


def train(
    name: str, batches: Tensor, steps: int, dtype: torch.dtype, compensated: bool
) -> tuple[float, Tensor]:
    """The loss on the last batch, which is held out; and how far each weight has moved."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(batches.device, dtype)
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach().float()
    optimizer = ck.optim.AdamW(model.parameters(), _RATE, max_grad_norm=1.0, compensated=compensated)

    def loss_on(batch: Tensor) -> Tensor:
        """In fp32, so that the runs differ only in what the optimiser holds."""
        wide = {name: each.float() for name, each in model.named_parameters()}
        return torch.func.functional_call(model, wide, (batch,), {"labels": batch}).loss

    for step in range(steps):
        loss_on(batches[step % (len(batches) - 1)]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        weights = (each.float() + optimizer.state[each].get("compensation", 0) for each in model.parameters())
        return loss_on(batches[-1]).item(), torch.nn.utils.parameters_to_vector(weights) - start


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.compensation", description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=40, help="default: %(default)s")
    args = parser.parse_args(argv)
    report.check_transformers(parser)
    from transformers import AutoTokenizer

    ids = torch.tensor(
        AutoTokenizer.from_pretrained(args.model)(" ".join(_TEXT.read_text().split())).input_ids
    )
    batches = ids[: len(ids) // (_BATCH * _LENGTH) * _BATCH * _LENGTH].view(-1, _BATCH, _LENGTH)
    batches = batches.cuda() if torch.cuda.is_available() else batches
    results = {title: train(args.model, batches, args.steps, *run) for title, run in RUNS.items()}
    table, wanted = (
        report.table("weights", "held-out loss", "never moved", "distance from fp32's change"),
        results["fp32"][1],
    )
    for title, (loss, moved) in results.items():
        shares = (moved == 0).double().mean(), (moved - wanted).double().norm() / wanted.double().norm()
        table.add_row(title, f"{loss:.3f}", *(f"{each:.1%}" for each in shares))
    report.terminal().print(table)
    return 0


if __name__ == "__main__":
    sys.exit(main())
