"""Distil a wide next-token model into a narrow one, without ever holding either's logits whole."""

import torch
from torch import nn

import cutekernels as ck

VOCABULARY, BATCH, LENGTH, PROMPT, TEMPERATURE = 512, 16, 32, 4, 2.0


class Model(nn.Module):
    """A stand-in for a language model: `body` gives the hidden states, and `head` the logits."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Embedding(VOCABULARY, width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)


def train(device: str, steps: int) -> list[float]:
    torch.manual_seed(0)
    teacher, student = Model(128).to(device).requires_grad_(False), Model(96).to(device)
    optimizer, losses = torch.optim.AdamW(student.parameters(), lr=1e-2), []
    for _ in range(steps):
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), device=device)
        labels = tokens[:, 1:].clone()
        labels[:, :PROMPT] = -100  # The prompt is not distilled.
        with torch.autocast(device, torch.bfloat16):
            loss = ck.fused_linear_jsd(
                student.body(tokens[:, :-1]),
                student.head.weight,
                teacher.body(tokens[:, :-1]),
                teacher.head.weight,
                labels,
                jsd_beta=0.5,
                temperature=TEMPERATURE,
            )
        (TEMPERATURE**2 * loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(steps: int = 200) -> None:
    losses = train("cuda" if torch.cuda.is_available() else "cpu", steps)
    print(f"JSD {losses[0]:.4f} -> {losses[-1]:.4f} in {steps} steps.\n\n{ck.summary()}")


if __name__ == "__main__":
    main()
