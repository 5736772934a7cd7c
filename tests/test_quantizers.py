import pytest
import torch
from vector_quantize_pytorch import FSQ, LFQ, SimVQ

from vqtok import nn

MAKERS = {
    "ema": lambda: nn.VectorQuantizer(16, 4, update=nn.EMAUpdate(16), revival=nn.Revival(16)),
    "loss": lambda: nn.VectorQuantizer(16, 4, update=nn.LossUpdate(), start=nn.UniformStart()),
    "cosine": lambda: nn.VectorQuantizer(
        16, 4, update=nn.EMAUpdate(16), lookup=nn.Cosine(), estimator=nn.Rotation()
    ),
    "fsq": lambda: nn.FiniteScalarQuantizer([8, 5, 2, 3]),
    "lfq": lambda: nn.LookupFreeQuantizer(4),
    "simvq": lambda: nn.SimVQ(16, 4),
}


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("shape", [(), (7,), (2, 3), (2, 3, 4, 5)])
def test_any_leading_shape_and_indices_decode_to_the_forward_value(name, shape):
    quantizer = MAKERS[name]()
    latents = torch.randn(*shape, 4, requires_grad=True)
    trained = quantizer(latents)
    (trained.codes.sum() + trained.loss).backward()
    assert latents.grad.isfinite().all()
    result = quantizer.eval()(latents)
    assert result.indices.shape == shape
    assert result.codes.equal(quantizer.codes_of(result.indices))


@pytest.mark.parametrize("name", MAKERS)
def test_autocast_changes_nothing(name):
    quantizer = MAKERS[name]()
    latents = torch.randn(2000, 4).bfloat16()
    quantizer(latents)
    plain = quantizer.eval()(latents.float())
    with torch.autocast("cpu", torch.bfloat16):
        mixed = quantizer(latents)
    assert mixed.codes.dtype == torch.float32
    assert mixed.indices.equal(plain.indices)


def test_beta_moves_the_codebook_and_gamma_the_encoder():
    quantizer = nn.VectorQuantizer(1, 2, update=nn.LossUpdate(beta=3.0), gamma=0.5)
    quantizer.start_from(torch.zeros(1, 2))
    latents = torch.tensor([[1.0, 2.0]], requires_grad=True)
    quantizer(latents).loss.backward()
    assert quantizer.codebook.grad.tolist() == [[-3.0, -6.0]]
    assert latents.grad.tolist() == [[0.5, 1.0]]


def test_ema_is_the_weighted_mean_of_assigned_latents():
    quantizer = nn.VectorQuantizer(1, 1, update=nn.EMAUpdate(1, decay=0.5))
    quantizer.start_from(torch.zeros(1, 1))
    quantizer(torch.tensor([[2.0], [4.0]]))
    assert quantizer.codebook.item() == pytest.approx((0.5 * 0 + 2 + 4) / (0.5 + 2))
    quantizer.eval()(torch.tensor([[100.0]]))
    assert quantizer.codebook.item() == pytest.approx(2.4)


def test_kmeans_codes_survive_the_first_updates():
    quantizer = nn.VectorQuantizer(64, 4, update=nn.EMAUpdate(64))
    latents = torch.randn(2000, 4) + 20
    assert [len(quantizer(latents).indices.unique()) for _ in range(3)] == [64] * 3


def test_a_revived_code_forgets_its_past_and_stays():
    quantizer = nn.VectorQuantizer(2, 1, update=nn.EMAUpdate(2), revival=nn.Revival(2, patience=2))
    quantizer.start_from(torch.zeros(2, 1))
    quantizer.codebook.copy_(torch.tensor([[0.0], [-500.0]]))
    quantizer.update.counts.fill_(1e9)
    latents = torch.tensor([[0.0]] * 7 + [[9.0]])
    assert quantizer(latents).revived == 1
    assert quantizer(latents + 1).indices[-1] == 1
    assert quantizer.codebook[1].item() == pytest.approx(9.5, abs=0.01)


@pytest.mark.parametrize("levels", [[8, 5, 5, 5], [7, 5, 5, 5, 5], [4, 3]])
def test_fsq_agrees_with_vector_quantize_pytorch(levels):
    latents = (2 * torch.randn(1, 3000, len(levels))).requires_grad_()
    ours = nn.FiniteScalarQuantizer(levels)(latents)
    codes, indices = FSQ(levels, preserve_symmetry=False)(latents)
    assert ours.indices.equal(indices.long())
    torch.testing.assert_close(ours.codes, codes)
    gradients = [torch.autograd.grad(value.sum(), latents) for value in (ours.codes, codes)]
    torch.testing.assert_close(*gradients)


def test_lfq_agrees_with_vector_quantize_pytorch():
    latents = (0.01 * torch.randn(1, 500, 5)).requires_grad_()
    ours = nn.LookupFreeQuantizer(5, gamma=0.25, entropy_weight=0.1)(latents)
    library = LFQ(codebook_size=32, entropy_loss_weight=0.1, commitment_loss_weight=0.25)
    codes, indices, loss = library(latents.flip(-1))  # its first channel is the highest bit
    assert ours.indices.equal(indices.long())
    assert ours.indices.equal(nn.FiniteScalarQuantizer([2] * 5)(latents).indices)
    torch.testing.assert_close(ours.codes, codes.flip(-1))
    torch.testing.assert_close(ours.loss, loss, atol=1e-4, rtol=0)
    gradients = [
        torch.autograd.grad(x, latents) for x in (ours.codes.sum() + ours.loss, codes.sum() + loss)
    ]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=0)


@pytest.mark.parametrize("rotation", [False, True])
def test_simvq_agrees_with_vector_quantize_pytorch(rotation):
    library = SimVQ(4, 64, rotation_trick=rotation, input_to_quantize_commit_loss_weight=0.25)
    quantizer = nn.SimVQ(64, 4, estimator=nn.Rotation() if rotation else None)
    quantizer.codebook.copy_(library.frozen_codebook)
    quantizer.basis.data.copy_(library.code_transform.weight.T)
    latents, upstream = torch.randn(1, 300, 4, requires_grad=True), torch.randn(1, 300, 4)
    ours, (codes, indices, loss) = quantizer(latents), library(latents)
    assert ours.indices.equal(indices)
    mine = torch.autograd.grad(
        (ours.codes * upstream).sum() + ours.loss, [latents, quantizer.basis]
    )
    theirs = torch.autograd.grad(
        (codes * upstream).sum() + loss, [latents, library.code_transform.weight]
    )
    torch.testing.assert_close(
        [ours.loss, *mine], [loss, theirs[0], theirs[1].T], atol=1e-4, rtol=1e-4
    )
