"""Take a LoRA step on one very long sample, with memory="least".

Attention makes a whole step last minutes, so only the first layers run. The others' weights, optimiser
state and offloaded inputs are held all the same.
"""

import argparse
import sys
import time
from typing import NamedTuple

import torch

import cutekernels as ck
from bench import report
from bench.shapes import SHAPES, Sizes, build
from cutekernels.integrations.memory import offload
from cutekernels.integrations.memory.policy import GIB

_WARM_UP_TOKENS = 8192


class Step(NamedTuple):
    seconds: float
    loss: float
    gradient_norm: float
    card_bytes: int  # The peak.
    host_bytes: int


def take_step(sizes: Sizes, tokens: int, layers: int, device: str) -> Step:
    from peft import LoraConfig, get_peft_model

    model = build(sizes, torch.bfloat16, device)
    model.enable_input_require_grads()  # As a trainer does.
    model = get_peft_model(model, LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear")).train()
    ck.patch(model, memory="least")
    idle, model.config.num_hidden_layers = model.config.num_hidden_layers - layers, layers
    trained = [each for each in model.parameters() if each.requires_grad]
    for each in trained:
        each.grad = torch.zeros_like(each)
    optimizer = torch.optim.AdamW(trained, fused=True)

    def step(count: int) -> tuple[float, float]:
        ids = torch.randint(model.config.vocab_size, (1, count), device=device)
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return loss.item(), norm.item()

    step(min(tokens, _WARM_UP_TOKENS))
    hidden = torch.zeros(tokens, model.config.hidden_size, dtype=torch.bfloat16, device=device)
    held, size = [_on_host(hidden) for _ in range(idle + layers)], hidden.nbytes
    del hidden, held[idle:]  # The step finds its blocks pinned, as every step but the first does.
    ck.reset_summary()
    start = time.perf_counter()
    loss, norm = step(tokens)
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() if device == "cuda" else 0
    return Step(seconds, loss, norm, peak, (len(held) + ck.summary().layers.offloaded) * size)


def _on_host(hidden: torch.Tensor) -> offload.Offloaded:
    if (offloaded := offload.offload(hidden)) is None:
        raise SystemExit("the host has no room for the layers' inputs")
    with offloaded.in_place_of(hidden):
        return offloaded


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.context", description=__doc__)
    parser.add_argument("--tokens", type=int, default=300_000, help="default: %(default)s")
    parser.add_argument("--layers", type=int, default=4, help="those that run; default: %(default)s")
    args, sizes = parser.parse_args(argv), SHAPES["Llama-3.1-8B"]
    if args.tokens < 2 or not 0 < args.layers <= int(sizes["num_hidden_layers"]):
        parser.error(f"--tokens must be at least 2, and --layers from 1 to {sizes['num_hidden_layers']}")
    report.check_transformers(parser)
    report.check_gpu(parser)
    with ck.use_backend("nvidia-cutedsl", strict=True):
        step = take_step(sizes, args.tokens, args.layers, "cuda")
    table = report.table("tokens", "layers", "seconds", "loss", "gradient norm", "card GiB", "host GiB")
    figures = *step[:3], step.card_bytes / GIB, step.host_bytes / GIB
    table.add_row(f"{args.tokens:,}", str(args.layers), *(f"{each:.2f}" for each in figures))
    report.terminal().print(report.heading(report.describe_run(1)), table, sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
