import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cosine_similarity, normalize
from vector_quantize_pytorch.vector_quantize_pytorch import rotate_to

from vqtok.nn import Rotation, StraightThrough, UnscaledRotation

ESTIMATORS = [StraightThrough, Rotation, UnscaledRotation]


def pass_back(estimator, z, q, g):
    z = z.clone().requires_grad_()
    value = estimator(z, q)
    value.backward(g)
    return value.detach(), z.grad


def explicit_matrix(kind, z, q):
    identity = torch.eye(len(z), dtype=z.dtype)
    if kind is StraightThrough:
        return identity
    z_unit, q_unit = normalize(z, dim=0), normalize(q, dim=0)
    w = normalize(z_unit + q_unit, dim=0)
    rotation = identity + 2 * q_unit.outer(z_unit) - 2 * w.outer(w)
    return rotation * (q.norm() / z.norm() if kind is Rotation else 1)


@pytest.mark.parametrize("kind", ESTIMATORS)
@given(seed=st.integers(0, 10_000), dim=st.integers(2, 16))
def test_value_is_q_and_gradient_is_the_transposed_matrix(kind, seed, dim):
    torch.manual_seed(seed)
    z, q, g = torch.randn(3, dim, dtype=torch.float64)
    value, gradient = pass_back(kind(), z, q, g)
    assert value.equal(q)
    torch.testing.assert_close(gradient, explicit_matrix(kind, z, q).T @ g)


@pytest.mark.parametrize("kind", [Rotation, UnscaledRotation])
def test_rotation_keeps_angles_and_scales_norms(kind):
    z, q, g = torch.randn(3, 2, 5, 7, 8)
    value, gradient = pass_back(kind(), z, q, g)
    assert value.equal(q)
    torch.testing.assert_close(cosine_similarity(z, gradient, -1), cosine_similarity(q, g, -1))
    ratio = q.norm(dim=-1) / z.norm(dim=-1) if kind is Rotation else 1
    torch.testing.assert_close(gradient.norm(dim=-1), g.norm(dim=-1) * ratio)


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize(("z_scale", "q_scale"), [(0, 1), (1, 0), (0, 0), (1, -1), (1, -3)])
def test_singular_points_stay_finite(kind, z_scale, q_scale):
    direction, g = torch.randn(2, 50, 8)
    value, gradient = pass_back(kind(), direction * z_scale, direction * q_scale, g)
    assert value.equal(direction * q_scale)
    assert (gradient.norm(dim=-1) <= 3.001 * g.norm(dim=-1)).all()


def test_rotation_agrees_with_vector_quantize_pytorch():
    z, q, g = torch.randn(3, 200, 8)
    ours, theirs = pass_back(Rotation(), z, q, g), pass_back(rotate_to, z, q, g)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
