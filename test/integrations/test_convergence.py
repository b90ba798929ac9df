"""Patched against stock models, trained on real text."""

import pytest
import torch

import cutekernels as ck

STEPS = 30


def differentiate(model, batch, step, device):
    model.zero_grad()
    loss = model(**batch(step, device, rows=4, length=32)).loss
    loss.backward()
    return loss.item(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).float()


def train(model, batch, device):
    """Each step's loss and gradients; and the weights before each step, and after the last."""
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, eps=1e-5)
    steps, weights = [], [flat_weights(model)]
    for step in range(STEPS):
        steps.append(differentiate(model, batch, step, device))
        optimizer.step()
        weights.append(flat_weights(model))
    losses, gradients = zip(*steps, strict=True)
    return torch.tensor(losses), torch.stack(gradients), weights


def flat_weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().float()


@pytest.mark.parametrize(
    ("dtype", "loss_error", "error"),
    [(torch.float32, 1e-5, 1e-3), pytest.param(torch.bfloat16, 5e-3, 0.1, marks=pytest.mark.gpu)],
    ids=["float32", "bfloat16"],
)
def test_thirty_steps(dtype, loss_error, error, family, pair, batch, model_target):
    stock, patched = (model.to(dtype) for model in pair(family, model_target.device))
    losses, gradients, weights = train(stock, batch, model_target.device)
    with ck.testing.expect_native(model_target.backend):
        found = train(patched, batch, model_target.device)
    assert losses[-1] < 0.8 * losses[0]
    torch.testing.assert_close(found[0], losses, rtol=loss_error, atol=0)
    assert (found[2][-1] - weights[-1]).norm() <= error * (weights[-1] - weights[0]).norm()
    if dtype == torch.bfloat16:  # The runs drift apart, and where the gradient spikes it magnifies that.
        for step, same in enumerate(found[2][:-1]):
            torch.nn.utils.vector_to_parameters(same.to(dtype), stock.parameters())
            gradients[step] = differentiate(stock, batch, step, model_target.device)[1]
    assert ((found[1] - gradients).norm(dim=1) <= error * gradients.norm(dim=1)).all()
