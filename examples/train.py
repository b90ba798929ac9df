"""Train a small Llama-style model on text, one character a token, and show which path each call took.

The samples have uneven lengths. They lie end to end in one row, so no padding is computed.
"""

import argparse
import dataclasses
import json
import sys
import time
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import charset_normalizer
import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor, nn

import cutekernels as ck

HEAD = 32  # Channels in an attention head.
EXPERTS, CHOSEN = 4, 2  # In the last layer, and for each token.
REPORT_EVERY = 10  # Steps. Reading the loss waits for the GPU.


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    layers: int
    context: int  # The longest sample.
    batch: int


SIZES = {
    "cuda": Size(width=512, layers=4, context=256, batch=56),
    "cpu": Size(width=128, layers=2, context=64, batch=40),
}


class Batch(NamedTuple):
    tokens: Tensor  # This and the next two have one row, with the samples end to end.
    targets: Tensor
    positions: Tensor
    boundaries: Tensor
    longest: int


def draw_batch(text: Tensor, size: Size, device: str) -> Batch:
    lengths = torch.randint(size.context // 8, size.context + 1, (size.batch,))
    starts = torch.randint(len(text) - size.context, (size.batch,)).repeat_interleave(lengths)
    positions = torch.cat([torch.arange(length) for length in lengths.tolist()])[None]
    boundaries = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).int()
    tensors = text[starts + positions], text[starts + positions + 1], positions, boundaries
    tokens, targets, positions, boundaries = (each.to(device, non_blocking=True) for each in tensors)
    return Batch(tokens, targets, positions, boundaries, int(lengths.max()))


def weight(*shape: int) -> nn.Parameter:
    """As `nn.Linear` starts its own."""
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1) * shape[-1] ** -0.5)


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_up, self.down = weight(6 * width, width), weight(width, 3 * width)

    def forward(self, x: Tensor) -> Tensor:
        return ck.gated_mlp(x, self.gate_up, self.down)


class Mixture(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, EXPERTS, bias=False)
        self.gate_up, self.down = weight(EXPERTS, 2 * width, width), weight(EXPERTS, width, width)

    def forward(self, x: Tensor) -> Tensor:
        shares, experts = self.router(x).softmax(-1).topk(CHOSEN)
        return ck.moe_mlp(x, self.gate_up, self.down, experts, shares)


class Layer(nn.Module):
    """Each branch's output is added to the stream by the norm that comes next."""

    def __init__(self, width: int, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = (nn.Parameter(torch.ones(width)) for _ in range(2))
        self.q, self.k, self.v, self.attention_out = (weight(width, width) for _ in range(4))
        self.q_norm, self.k_norm = nn.Parameter(torch.ones(HEAD)), nn.Parameter(torch.ones(HEAD))
        self.mlp = mlp

    def forward(
        self, branch: Tensor | None, stream: Tensor, cos: Tensor, sin: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        if branch is None:
            x = ck.rms_norm(stream, self.attention_norm)
        else:
            x, stream = ck.fused_add_rms_norm(branch, stream, self.attention_norm)
        projected = ck.linears(x, (self.q, self.k, self.v))
        q, k, v = (each.unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in projected)
        # Given `cos` and `sin`, qk_norm would do both in one pass.
        q, k = ck.rope(*ck.qk_norm(q, k, self.q_norm, self.k_norm), cos, sin)
        attended = ck.attention(
            q, k, v, is_causal=True, cu_seqlens=batch.boundaries, max_seqlen=batch.longest
        )
        branch = ck.linear(attended.transpose(1, 2).flatten(2), self.attention_out)
        x, stream = ck.fused_add_rms_norm(branch, stream, self.mlp_norm)
        return self.mlp(x), stream


class Model(nn.Module):
    angles: Tensor

    def __init__(self, vocabulary: int, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, size.width)
        kinds = [*[Mlp] * (size.layers - 1), Mixture]
        self.layers = nn.ModuleList(Layer(size.width, kind(size.width)) for kind in kinds)
        self.norm = nn.Parameter(torch.ones(size.width))
        self.head = nn.Linear(size.width, vocabulary, bias=False)
        frequencies = 10_000 ** -(torch.arange(0, HEAD, 2) / HEAD)
        self.register_buffer("angles", torch.outer(torch.arange(size.context), frequencies).repeat(1, 2))

    def forward(self, batch: Batch) -> Tensor:
        """The loss. The head's logits are never held whole."""
        branch, stream, angles = None, self.embedding(batch.tokens), self.angles[batch.positions]
        cos, sin = angles.cos(), angles.sin()
        for layer in self.layers:
            branch, stream = layer(branch, stream, cos, sin, batch)
        assert branch is not None
        hidden, _ = ck.fused_add_rms_norm(branch, stream, self.norm)
        return ck.fused_linear_cross_entropy(hidden, self.head.weight, batch.targets)


def read_text(path: Path, encoding: str | None) -> str:
    text = path.read_text(encoding) if encoding else str(charset_normalizer.from_path(path).best() or "")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def train(text: str, steps: int, device: str, console: Console) -> list[float]:
    """The loss at each step."""
    size, codes = SIZES[device], {character: code for code, character in enumerate(sorted(set(text)))}
    encoded = torch.tensor([codes[character] for character in text])
    torch.manual_seed(0)
    model = Model(len(codes), size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.4 / size.width, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.05, total_iters=20)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    place = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    console.print(f"Training {parameters / 1e6:.1f}M parameters on {len(text):,} characters, on {place}.")

    losses, counts, padded, start, speed = [], [], 0, 0.0, ""
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    with Progress(*columns, console=console) as progress:
        bar = progress.add_task("starting", total=steps)
        for step in range(steps):
            batch = draw_batch(encoded, size, device)
            counts.append(batch.tokens.numel())
            padded += size.batch * batch.longest
            with torch.autocast(
                device, torch.bfloat16, enabled=device == "cuda" and torch.cuda.is_bf16_supported()
            ):
                loss = model(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses.append(loss.detach())
            if step % REPORT_EVERY == 0 or step == steps - 1:
                status = f"loss {loss.item():.3f}"
                if step == 0:
                    start = time.perf_counter()  # The first step compiles the kernels.
                else:
                    speed = f", {sum(counts[1:]) / (time.perf_counter() - start):,.0f} tokens/s"
                progress.update(bar, completed=step + 1, description=status + speed)
    console.print(f"Loss {losses[0].item():.3f} -> {losses[-1].item():.3f} in {steps} steps{speed}.")
    padding = padded - sum(counts)
    console.print(f"Left out {padding:,} tokens of padding, {padding / padded:.0%} of the padded batches.\n")
    return torch.stack(losses).tolist()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own help topics")
    parser.add_argument("--encoding", help="of FILE; default: what charset_normalizer finds")
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument("--backend", default="nvidia-cutedsl", help="default: %(default)s")
    parser.add_argument("--strict", action="store_true", help="stop at the first fallback")
    parser.add_argument("--losses", type=Path, metavar="FILE", help="write each step's loss as JSON")
    args = parser.parse_args(argv)
    console = Console(highlight=False, markup=False)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    if args.steps < 1:
        parser.error(f"--steps must be at least 1; got {args.steps}")
    if args.losses and (args.losses.is_dir() or not args.losses.parent.is_dir()):
        parser.error(f"--losses: cannot write {args.losses}")
    try:
        ck.set_backend(args.backend, strict=args.strict)
    except ValueError as error:
        parser.error(f"--backend: {error}")
    try:
        text = read_text(args.text, args.encoding) if args.text else "\n".join(topics.values())
    except OSError as error:
        parser.error(f"--text: cannot read {args.text}: {error.strerror}")
    except (LookupError, UnicodeError) as error:
        parser.error(f"--encoding: cannot read {args.text} as {args.encoding}: {error}")
    if len(text) <= (context := SIZES[device].context):
        parser.error(
            f"--text: {args.text} is too short: it has {len(text)} characters, and needs {context + 1}"
        )

    try:
        # The closing table gives each reason once, where the warnings would give it for each op.
        with warnings.catch_warnings(action="ignore", category=ck.FallbackWarning):
            losses = train(text, args.steps, device, console)
    except ck.FallbackError as error:
        print(f"--strict: {error}", file=sys.stderr)
        return 1
    console.print(ck.summary())
    if args.losses:
        args.losses.write_text(json.dumps(losses))
    return 0


if __name__ == "__main__":
    sys.exit(main())
