"""Compiling and CUDA graphs. Where either fails, training goes on without it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from vqtok.errors import cause_of

# Libraries allocate, tune and compile on their first calls, which a graph cannot hold.
PLAIN_STEPS = 3


def compiled(
    function: Callable[..., Any], wanted: bool, on_warning: Callable[[str], None]
) -> Callable[..., Any]:
    if not wanted:
        return function
    config: Any = import_module("torch._functorch.config")  # which is slow to load
    current: Callable[..., Any] = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        nonlocal current
        try:
            # Or the backward graph would be compiled in `backward`, too late to fall back.
            with config.patch(force_non_lazy_backward_lowering=True):
                return current(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # no compiler, or one that does not know this GPU
            if current is function:
                raise
            on_warning(f"torch.compile failed, so training is slower ({cause_of(error)}).")
            current = function
            return function(*arguments)

    return call


class Replayed:
    """Calls `step` on each batch: plainly at first, and then as one CUDA graph."""

    def __init__(
        self, step: Callable[[Tensor], None], wanted: bool, on_warning: Callable[[str], None]
    ) -> None:
        self._step, self._wanted, self._on_warning = step, wanted, on_warning
        self._calls = 0
        self._stream: torch.cuda.Stream | None = None
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, pixels: Tensor) -> None:
        self._calls += 1
        if self._wanted and self._calls == PLAIN_STEPS + 1:
            self._capture(pixels.clone())
        if self._captured:
            graph, held = self._captured
            held.copy_(pixels)
            graph.replay()
        elif self._wanted:
            self._on_side_stream(pixels)
        else:
            self._step(pixels)

    def _on_side_stream(self, pixels: Tensor) -> None:
        """The one that the capture will use, since autograd remembers streams."""
        self._stream = self._stream or torch.cuda.Stream(pixels.device)
        self._stream.wait_stream(torch.cuda.current_stream(pixels.device))
        with torch.cuda.stream(self._stream):
            self._step(pixels)
        torch.cuda.current_stream(pixels.device).wait_stream(self._stream)

    def _capture(self, held: Tensor) -> None:
        """Capturing runs nothing, so a failure leaves the weights as they were."""
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                torch.cuda.stream(self._stream),  # a failed capture does not switch back itself
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                self._step(held)
            self._captured = graph, held
        except RuntimeError as error:
            self._on_warning(f"No CUDA graph, so training is slower ({cause_of(error)}).")
            self._wanted = False
            # torch's generator stays in capture mode until some capture ends well.
            with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                held.zero_()
