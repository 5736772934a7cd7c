"""SOAP (arXiv 2409.11321): Adam, run in the eigenbasis of the gradient's covariance.

Neighbouring pixels and channels are strongly correlated, which plain Adam cannot undo. Each
kernel gets one small basis per axis: outputs, taps and inputs.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_VARIANCE_DECAY = 0.99
_COVARIANCE_RATE = 0.05
_COVARIANCE_EVERY = 4
_BASIS_EVERY = 40
_EARLY_BASIS_STEPS = (2, 5, 10, 20)
# A kernel with more inputs has smaller weights, so it takes smaller steps. At one rate for all,
# the blocks' ReLUs die within a few thousand steps and leave a nearly linear network.
_FULL_RATE_INPUTS = 48


class Soap(torch.optim.Optimizer):
    """Whatever is not a convolution kernel gets plain Adam. `dtype` is that of the rotations."""

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                state, rate = self.state[parameter], group["lr"]
                if parameter.ndim == 4:
                    gradient = parameter.grad.permute(0, 2, 3, 1)
                    direction = self._kernel_direction(state, gradient.flatten(1, 2).contiguous())
                    direction = direction.view(gradient.shape).permute(0, 3, 1, 2)
                    rate *= min(1, math.sqrt(_FULL_RATE_INPUTS / parameter[0].numel()))
                    parameter.mul_(1 - rate * group["weight_decay"])
                else:
                    direction = _adam_direction(state, parameter.grad)
                step = int(state["step"])
                correction = math.sqrt(1 - _VARIANCE_DECAY**step) / (1 - _MOMENTUM**step)
                parameter.add_(direction, alpha=-rate * correction)

    def _kernel_direction(self, state: dict[str, Any], gradient: Tensor) -> Tensor:
        """(outputs, taps, inputs) gradient -> the direction to step in."""
        if not state:
            for axis, length in enumerate(gradient.shape):
                state[f"covariance{axis}"] = gradient.new_zeros(length, length)
                state[f"basis{axis}"] = torch.eye(length, device=gradient.device)
        step = int(state.get("step", 0)) + 1
        gradient = gradient.to(self.dtype)
        if step % _COVARIANCE_EVERY == 0 or step < _EARLY_BASIS_STEPS[-1]:
            for axis in range(3):
                rows = gradient.movedim(axis, 0).flatten(1)
                state[f"covariance{axis}"].lerp_((rows @ rows.T).float(), _COVARIANCE_RATE)
        if step % _BASIS_EVERY == 0 or step in _EARLY_BASIS_STEPS:
            _refresh_bases(state, exact=step == _EARLY_BASIS_STEPS[0])
        bases = [basis.to(self.dtype) for basis in _bases(state)]
        direction = _adam_direction(state, _rotate(gradient, bases).float())
        return _rotate(direction.to(self.dtype), [basis.T for basis in bases])


def _adam_direction(state: dict[str, Any], gradient: Tensor) -> Tensor:
    if "step" not in state:
        state["step"] = torch.tensor(0)
        state["mean"], state["variance"] = torch.zeros_like(gradient), torch.zeros_like(gradient)
    state["step"] += 1
    state["mean"].lerp_(gradient, 1 - _MOMENTUM)
    state["variance"].mul_(_VARIANCE_DECAY).addcmul_(gradient, gradient, value=1 - _VARIANCE_DECAY)
    # The floor also keeps dead units out of the denormal range, where CPUs crawl.
    return state["variance"].clamp_(min=1e-24).rsqrt().mul_(state["mean"])


def _bases(state: dict[str, Any]) -> list[Tensor]:
    return [state[f"basis{axis}"] for axis in range(3)]


def _rotate(values: Tensor, bases: list[Tensor]) -> Tensor:
    """Each product consumes the leading axis and appends it, so three restore the order."""
    shape = values.shape
    for basis in bases:
        values = values.reshape(len(basis), -1)
        values = values.T @ basis if len(basis) > 1 else values
    return values.reshape(shape)


def _refresh_bases(state: dict[str, Any], *, exact: bool) -> None:
    mean = _rotate(state["mean"], [basis.T for basis in _bases(state)])
    for axis, basis in enumerate(_bases(state)):
        if len(basis) == 1:
            continue
        # On the CPU, because not every accelerator has these factorisations.
        covariance, basis = state[f"covariance{axis}"].cpu(), basis.cpu()
        covariance = covariance / covariance.trace().clamp(min=1e-30) + 1e-9 * torch.eye(len(basis))
        if exact:
            basis = torch.linalg.eigh(covariance.double()).eigenvectors.flip(1).float()
            state["variance"].fill_(state["variance"].mean())
        else:  # one power iteration keeps each direction in line with its stored variance
            image = covariance @ basis
            order = (basis * image).sum(0).argsort(descending=True, stable=True)
            basis = torch.linalg.qr(image[:, order]).Q
            state["variance"] = state["variance"].index_select(axis, order.to(mean.device))
        state[f"basis{axis}"] = basis.contiguous().to(mean.device)
    state["mean"] = _rotate(mean, _bases(state))
