"""The nearest code as one Triton kernel, which never stores a distance."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = 128
_LANES = 16


@triton.jit(do_not_specialize=["count"])
def _search(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own types
    latents,
    codes,
    found,
    count,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Both inputs are transposed. Each lane keeps the best of every LANES-th code."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = rows < count
    lanes = tl.arange(0, LANES)
    least = tl.full((ROWS, LANES), float("inf"), tl.float32)
    where = tl.zeros((ROWS, LANES), tl.int32)
    for first in range(0, SIZE, LANES):
        distances = tl.zeros((ROWS, LANES), tl.float32)
        for axis in tl.static_range(DIM):
            latent = tl.load(latents + axis * count.to(tl.int64) + rows, present, 0.0)
            gaps = latent[:, None] - tl.load(codes + axis * SIZE + first + lanes)[None, :]
            distances += gaps * gaps
        is_nearer = distances < least
        where = tl.where(is_nearer, first, where)
        least = tl.where(is_nearer, distances, least)
    is_best = least == tl.min(least, 1)[:, None]
    tl.store(found + rows, tl.min(tl.where(is_best, where + lanes[None, :], SIZE), 1), present)


def fused_lookup(latents: Tensor, codebook: Tensor) -> Tensor:
    """(N, d) and (K, d) fp32 -> (N,) int64, by direct distance. Ties go to the lowest index."""
    count, (size, dim) = len(latents), codebook.shape
    # The filler is infinitely far from every latent.
    codes = torch.nn.functional.pad(codebook.T, (0, -size % _LANES), value=torch.inf).contiguous()
    found = torch.empty(count, dtype=torch.int64, device=latents.device)
    _search[(triton.cdiv(count, _ROWS),)](
        latents.T.contiguous(), codes, found, count, codes.shape[1], dim, _ROWS, _LANES
    )
    return found
