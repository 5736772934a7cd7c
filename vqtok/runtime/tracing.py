"""Telling when torch records a graph, and does not just run the network."""

import torch


def is_exporting() -> bool:
    """A trace would record the result of a search outside torch as a constant."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()
