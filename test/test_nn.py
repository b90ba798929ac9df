"""`cutekernels.nn` against `torch.nn` and against the functions."""

import pytest
import torch

import cutekernels as ck


@pytest.mark.parametrize(
    ("name", "args", "keywords"),
    [
        ("RMSNorm", (8,), {}),
        ("RMSNorm", ((3, 8), 0.1), {}),
        ("RMSNorm", (8,), {"elementwise_affine": False}),
        ("LayerNorm", ([4, 3, 8],), {"eps": 0.1}),
        ("LayerNorm", (8,), {"bias": False}),
        ("GroupNorm", (2, 4), {}),
        ("GroupNorm", (4, 4), {"affine": False, "eps": 0.1}),
    ],
    ids=str,
)
def test_norms_match_their_namesakes(name, args, keywords, target):
    torch.manual_seed(0)
    theirs, ours = (
        getattr(space, name)(*args, **keywords, device=target.device) for space in (torch.nn, ck.nn)
    )
    ours.load_state_dict({key: value.normal_() for key, value in theirs.state_dict().items()})
    x, dy = torch.randn(2, 2, 4, 3, 8, device=target.device)
    x.requires_grad_()

    def results(module):
        y = module(x)
        return y, torch.autograd.grad(y, [x, *module.parameters()], dy)

    with ck.testing.expect_native(target.backend):
        torch.testing.assert_close(results(ours), results(theirs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_rms_norms_default_eps_is_pytorchs(dtype):
    x = torch.full((2, 8), 1e-4, dtype=dtype)
    torch.testing.assert_close(ck.nn.RMSNorm(8, dtype=dtype)(x), torch.nn.RMSNorm(8, dtype=dtype)(x))


def test_a_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"^input must end in the dimensions \(3, 8\)"):
        ck.nn.LayerNorm((3, 8), elementwise_affine=False)(torch.ones(2, 8, 3))


def test_losses_pass_on_their_options():
    torch.manual_seed(0)
    (x, other), (head, teacher), weight = torch.randn(2, 6, 4), torch.randn(2, 9, 4), torch.rand(9)
    q, p, labels = (x @ head.T).log_softmax(-1), (other @ teacher.T).log_softmax(-1), torch.arange(6)
    entropy = {
        "ignore_index": 2,
        "reduction": "none",
        "label_smoothing": 0.1,
        "lse_square_scale": 0.2,
        "softcap": 3,
    }
    for module, function, args, keywords in [
        (ck.nn.CrossEntropyLoss, ck.cross_entropy, (q, labels), entropy | {"weight": weight}),
        (ck.nn.KLDivLoss, ck.kl_div, (q, p), {"reduction": "sum", "log_target": True}),
        (ck.nn.JSDLoss, ck.jsd, (q, p, labels), {"beta": 0.2, "ignore_index": 1}),
        (
            ck.nn.FusedLinearCrossEntropyLoss,
            ck.fused_linear_cross_entropy,
            (x, head, labels, weight),
            entropy | {"ce_weight": weight, "chunk_size": 4, "skip_ignored": True},
        ),
        (
            ck.nn.FusedLinearJSDLoss,
            ck.fused_linear_jsd,
            (x, head, other, teacher, labels),
            {
                "jsd_beta": 0.2,
                "ignore_index": 1,
                "temperature": 2.0,
                "chunk_size": 4,
                "teacher_logit_scale": 3,
            },
        ),
    ]:
        assert torch.equal(module(**keywords)(*args), function(*args, **keywords))


def test_class_weights_are_a_buffer_as_in_pytorch():
    ours = ck.nn.CrossEntropyLoss(torch.ones(5))
    ours.load_state_dict(torch.nn.CrossEntropyLoss(torch.full((5,), 2.0)).state_dict())
    assert ours.double().weight.tolist() == [2.0] * 5
    assert list(ck.nn.FusedLinearCrossEntropyLoss(torch.ones(5)).state_dict()) == ["ce_weight"]


def test_a_norm_with_an_offset_starts_with_a_scale_of_1():
    norm, x = (
        ck.nn.RMSNorm(64, 1e-6, dtype=torch.bfloat16, offset=1.0, casting_mode="llama"),
        torch.randn(3, 64).bfloat16(),
    )
    assert torch.equal(norm(x), ck.rms_norm(x))
    torch.nn.init.normal_(norm.weight)
    assert torch.equal(norm(x), ck.rms_norm(x, norm.weight, offset=1.0, casting_mode="llama"))
    with pytest.raises(ValueError, match=r"^casting_mode must"):
        ck.nn.RMSNorm(64, casting_mode="none")
