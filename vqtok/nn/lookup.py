"""The nearest code, by the means that suit the device. None of them waits for an accelerator."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from vqtok.nn.search import CodeSearch
from vqtok.runtime.tracing import is_exporting

# The kernel is unrolled over dimensions, so wide codes are left to a matrix product.
_MOST_FUSED_DIM = 64
_GROUP_SIZE = 1024
_CHUNK_SCORES = 1 << 26


def nearest_codes(latents: Tensor, codebook: Tensor) -> Tensor:
    """(..., d) latents and a (K, d) codebook -> (...) int64 indices."""
    if is_exporting():
        return plain_lookup(latents, codebook)
    if latents.is_cpu:
        return CodeSearch(codebook)(latents)
    codebook = codebook.detach().float()
    flat = latents.detach().float().reshape(-1, codebook.shape[1])
    if flat.is_cuda and flat.shape[1] <= _MOST_FUSED_DIM and (fused := _fused_lookup(flat.device)):
        with torch.cuda.device(flat.device):
            return fused(flat, codebook).view(latents.shape[:-1])
    parts = [plain_lookup(part, codebook) for part in flat.split(_CHUNK_SCORES // _GROUP_SIZE)]
    return torch.cat(parts).view(latents.shape[:-1])


def plain_lookup(latents: Tensor, codebook: Tensor) -> Tensor:
    """In torch's own operations, for any shape, so that it traces and exports.

    A matrix product picks the nearest code of each group, which bounds memory. Direct distance,
    which rounds far less, then picks among the groups.
    """
    centre = codebook.mean(0)  # far from the origin, the product would lose the differences
    latents, codebook, nominees = latents - centre, codebook - centre, []
    for start in range(0, int(codebook.shape[0]), _GROUP_SIZE):
        group = codebook[start : start + _GROUP_SIZE]
        scores = torch.nn.functional.linear(latents, -2 * group, group.square().sum(1))
        nominees.append(scores.argmin(-1) + start)
    indices = torch.stack(nominees, -1)
    distances = (codebook[indices] - latents.unsqueeze(-2)).square().sum(-1)
    return indices.gather(-1, distances.argmin(-1, keepdim=True)).squeeze(-1)


@cache
def _fused_lookup(device: torch.device) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The Triton kernel, if Triton is installed and can build it for this GPU."""
    try:
        from vqtok.nn.kernel import fused_lookup

        with torch.cuda.device(device):
            fused_lookup(*torch.zeros(2, 16, 1, device=device))
    except ImportError:
        return None
    except Exception as error:  # an old GPU, or no C compiler
        warnings.warn(f"Triton does not run here, so the search is slower: {error}", stacklevel=1)
        return None
    return fused_lookup
