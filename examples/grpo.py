"""A GRPO-style loss. A bigram policy learns to follow each token with one of the other parity.

The sampler scores one position at a time, and the trainer all positions at once. `logprob` gives both the
same bits, so the first update of each round is exactly on-policy.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import cutekernels as ck

VOCABULARY, PROMPTS, GROUP, LENGTH = 32, 16, 8, 8
TEMPERATURE, CLIP, ENTROPY_BONUS, UPDATES = 0.8, 0.2, 0.01, 2


class Round(NamedTuple):
    reward: float
    mismatch: float  # The largest gap between the sampler's and the trainer's log-probabilities.


@torch.no_grad()
def sample(policy: nn.Module, prompts: Tensor) -> tuple[Tensor, Tensor]:
    """Each prompt with its completion, and the completion's log-probabilities."""
    tokens, logprobs = [prompts], torch.empty(len(prompts), LENGTH, device=prompts.device)
    for position in range(LENGTH):
        logits = policy(tokens[-1])
        tokens.append(ck.softmax(logits / TEMPERATURE).multinomial(1)[:, 0])
        ck.logprob(logits, tokens[-1], temperature=TEMPERATURE, out=logprobs[:, position])
    return torch.stack(tokens, 1), logprobs


def grpo_loss(logprobs: Tensor, old_logprobs: Tensor, rewards: Tensor) -> Tensor:
    groups = rewards.view(-1, GROUP)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    ratios = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()


def train(device: str, rounds: int) -> list[Round]:
    torch.manual_seed(0)
    policy = nn.Embedding(VOCABULARY, VOCABULARY).to(device)
    optimizer, history = torch.optim.Adam(policy.parameters(), lr=0.1), []
    for _ in range(rounds):
        prompts = torch.randint(VOCABULARY, (PROMPTS,), device=device).repeat_interleave(GROUP)
        tokens, old_logprobs = sample(policy, prompts)
        rewards = (tokens.diff() % 2).float().mean(1)
        for update in range(UPDATES):
            # With a large head, `fused_linear_logprob` takes the hidden states and never holds the logits.
            logprobs, entropy = ck.logprob(
                policy(tokens)[:, :-1], tokens[:, 1:], temperature=TEMPERATURE, return_entropy=True
            )
            if update == 0:
                history.append(Round(rewards.mean().item(), (logprobs - old_logprobs).abs().max().item()))
            (grpo_loss(logprobs, old_logprobs, rewards) - ENTROPY_BONUS * entropy.mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
    return history


def main(rounds: int = 40) -> None:
    history = train("cuda" if torch.cuda.is_available() else "cpu", rounds)
    print(f"Reward {history[0].reward:.2f} -> {history[-1].reward:.2f} in {rounds} rounds.")
    print(
        f"Sampler and trainer differed by at most {max(each.mismatch for each in history)}.\n\n{ck.summary()}"
    )


if __name__ == "__main__":
    main()
