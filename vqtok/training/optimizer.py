"""SOAP (arXiv 2409.11321): Adam, run in the eigenbasis of the gradient's covariance.

Neighbouring pixels and channels are strongly correlated, which plain Adam cannot undo. Each
kernel gets one small basis per axis: outputs, taps and inputs. Kernels of one shape are stacked.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

_VARIANCE_DECAY = 0.99
_COVARIANCE_RATE = 0.05
_COVARIANCE_EVERY = 4
_EARLY_BASIS_STEPS = (2, 5, 10, 20, 40, 80)
# A GPU takes many steps in the time that new bases take.
_BASIS_EVERY = {"cuda": 240}
_USUAL_BASIS_EVERY = 40
# A kernel with more inputs has smaller weights, so it takes smaller steps. At one rate for all,
# the blocks' ReLUs die within a few thousand steps and leave a nearly linear network.
_FULL_RATE_INPUTS = 48


class Soap:
    """Whatever is not a dense kernel gets plain Adam. `dtype` is that of the rotations.

    `step` is the same work every time and reads nothing back, so a CUDA graph can hold it.
    `update_preconditioner` does what is due only now and then.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float | Tensor,
        weight_decay: float,
        dtype: torch.dtype,
        momentum: float = 0.9,
        rate_scales: Sequence[float] | None = None,
    ) -> None:
        self.parameters = list(parameters)
        self.lr, self.weight_decay, self.momentum = lr, weight_decay, momentum
        self.count = self.parameters[0].new_zeros(())
        by_shape, self._small = defaultdict(list), []
        scales = []
        for parameter, scale in zip(
            self.parameters, rate_scales or [1.0] * len(self.parameters), strict=True
        ):
            if parameter.ndim == 4 and parameter.shape[1] > 1:
                by_shape[parameter.shape].append(parameter)
            else:
                self._small.append(parameter)
                scales.append(parameter.new_full((parameter.numel(),), scale))
        self._stacks = [_Stack(kernels, dtype) for kernels in by_shape.values()]
        self._scales = torch.cat([self.count.new_zeros(0), *scales])
        self._moments = _Moments(self._scales)

    @torch.no_grad()
    def step(self) -> None:
        self.count += 1
        rate = self.lr * (1 - _VARIANCE_DECAY**self.count).sqrt() / (1 - self.momentum**self.count)
        for stack in self._stacks:
            kernels = [kernel.permute(0, 2, 3, 1) for kernel in stack.kernels]
            direction = stack.direction(self.momentum)
            values = torch.stack(kernels).mul_(1 - self.lr * (stack.scale * self.weight_decay))
            values.addcmul_(direction.view(values.shape), rate, value=-stack.scale)
            _where_trained(torch._foreach_copy_, stack.kernels, values.permute(0, 1, 4, 2, 3))
        if self._small:
            gradient = torch.cat([_gradient_of(parameter).reshape(-1) for parameter in self._small])
            steps = self._moments.direction(gradient, self.momentum).mul_(self._scales).mul_(rate)
            _where_trained(torch._foreach_sub_, self._small, self._like_small(steps))

    @torch.no_grad()
    def update_preconditioner(self, step: int) -> None:
        """After the `step`-th step, from 1: follow the covariances, and the bases with them."""
        every = _BASIS_EVERY.get(self.count.device.type, _USUAL_BASIS_EVERY)
        for stack in self._stacks:
            if step % _COVARIANCE_EVERY == 0 or step < 20:
                stack.observe()
            if step % every == 0 or step in _EARLY_BASIS_STEPS:
                stack.refresh(exact=step == _EARLY_BASIS_STEPS[0])

    def state(self) -> dict[Tensor, dict[str, Tensor]]:
        """Each parameter's, as views. Writing to them restores it."""
        means, variances = map(self._like_small, (self._moments.mean, self._moments.variance))
        state = {
            parameter: {"mean": mean, "variance": variance}
            for parameter, mean, variance in zip(self._small, means, variances, strict=True)
        }
        for stack in self._stacks:
            tensors = {"mean": stack.moments.mean, "variance": stack.moments.variance}
            for axis in range(3):
                tensors[f"covariance{axis}"] = stack.covariances[axis]
                tensors[f"basis{axis}"] = stack.bases[axis]
            for index, kernel in enumerate(stack.kernels):
                state[kernel] = {key: values[index] for key, values in tensors.items()}
        return {parameter: own | {"step": self.count} for parameter, own in state.items()}

    def _like_small(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([parameter.numel() for parameter in self._small]) if self._small else ()
        return [part.view(p.shape) for part, p in zip(parts, self._small, strict=True)]


class _Moments:
    def __init__(self, like: Tensor) -> None:
        self.mean, self.variance = torch.zeros_like(like), torch.zeros_like(like)

    def direction(self, gradient: Tensor, momentum: float) -> Tensor:
        self.mean.lerp_(gradient, 1 - momentum)
        self.variance.mul_(_VARIANCE_DECAY).addcmul_(gradient, gradient, value=1 - _VARIANCE_DECAY)
        # The floor also keeps dead units out of the denormal range, where CPUs crawl.
        return self.variance.clamp_(min=1e-24).rsqrt().mul_(self.mean)


class _Stack:
    """Kernels of one shape, as (kernels, outputs, taps, inputs)."""

    def __init__(self, kernels: list[Tensor], dtype: torch.dtype) -> None:
        outputs, inputs, height, width = kernels[0].shape
        self.kernels, lengths = kernels, (outputs, height * width, inputs)
        self.scale = min(1.0, math.sqrt(_FULL_RATE_INPUTS / (inputs * height * width)))
        zeros = kernels[0].new_zeros(len(kernels), *lengths)
        self.gradient, self.moments = zeros.to(dtype), _Moments(zeros)
        self.covariances = [zeros.new_zeros(len(kernels), n, n) for n in lengths]
        self.bases = [torch.zeros_like(covariance) for covariance in self.covariances]
        for basis in self.bases:
            basis.diagonal(dim1=1, dim2=2).fill_(1)

    def direction(self, momentum: float) -> Tensor:
        gradients = torch.stack([_gradient_of(k).permute(0, 2, 3, 1) for k in self.kernels])
        self.gradient.copy_(gradients.view(self.gradient.shape))
        bases = [basis.to(self.gradient.dtype) for basis in self.bases]
        direction = self.moments.direction(_rotate(self.gradient, bases).float(), momentum)
        return _rotate(direction.to(self.gradient.dtype), [basis.mT for basis in bases])

    def observe(self) -> None:
        for axis, covariance in enumerate(self.covariances):
            if covariance.shape[1] > 1:
                rows = self.gradient.movedim(axis + 1, 1).flatten(2)
                covariance.lerp_((rows @ rows.mT).float(), _COVARIANCE_RATE)

    def refresh(self, *, exact: bool) -> None:
        mean, variance = self.moments.mean, self.moments.variance
        unrotated = _rotate(mean, [basis.mT for basis in self.bases])
        # Apple's GPUs lack these factorisations.
        place = torch.device("cpu") if mean.device.type == "mps" else mean.device
        for axis, (covariance, basis) in enumerate(zip(self.covariances, self.bases, strict=True)):
            if basis.shape[1] == 1:
                continue
            trace = covariance.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-30)
            # A run that has diverged is stopped by its next log entry, not here.
            matrix = (covariance / trace[:, None, None]).nan_to_num_(0, 0, 0).to(place)
            matrix.diagonal(dim1=1, dim2=2).add_(1e-9)
            if exact:
                basis.copy_(torch.linalg.eigh(matrix.double()).eigenvectors.flip(2).float())
                variance.copy_(variance.mean((1, 2, 3), keepdim=True))
                continue
            # One power iteration keeps each direction in line with its stored variance.
            image = matrix @ basis.to(place)
            order = (basis.to(place) * image).sum(1).argsort(dim=1, descending=True, stable=True)
            basis.copy_(torch.linalg.qr(image.take_along_dim(order[:, None], 2)).Q)
            along = order.to(mean.device)[:, :, None, None].movedim(1, axis + 1)
            variance.copy_(variance.take_along_dim(along, axis + 1))
        mean.copy_(_rotate(unrotated, self.bases))


def _rotate(values: Tensor, bases: list[Tensor]) -> Tensor:
    """Each product consumes the leading axis and appends it, so three restore the order."""
    shape = values.shape
    for basis in bases:
        if basis.shape[1] > 1:
            values = values.reshape(shape[0], basis.shape[1], -1).mT @ basis
    return values.reshape(shape)


def _gradient_of(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def _where_trained(
    update: Callable[..., object], parameters: list[Tensor], values: Iterable[Tensor]
) -> None:
    """A parameter without a gradient stays as it is."""
    pairs = [pair for pair in zip(parameters, values, strict=True) if pair[0].grad is not None]
    if pairs:
        update(*zip(*pairs, strict=True))
