"""uint8 .npy arrays: one image, or a stack of them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from vqtok.errors import VqtokError
from vqtok.images.arrays import check_image_array
from vqtok.limits import MAX_MEMBER_BYTES
from vqtok.sources.listing import Listing
from vqtok.sources.sample import Content, Pixels
from vqtok.storage.npy import ArrayPlace


def picture(listing: Listing, member: int) -> Content:
    array = listing.array(member)
    check_image_array(listing.place(member), array.shape, array.dtype)
    return next(_parts(listing, member, array, [0]))


def stack(listing: Listing, member: int, rows: Sequence[int]) -> Iterator[Content]:
    """Some rows of an (N, H, W, C) array."""
    array = listing.array(member)
    check_image_array(listing.place(member), array.shape[1:], array.dtype)
    if array.order == "C":
        yield from _parts(listing, member, array._replace(shape=array.shape[1:]), rows)
        return
    # The rows of a Fortran array are scattered through the file.
    whole = next(_parts(listing, member, array, [0]))
    whole = whole.place.load(whole.path) if isinstance(whole, Pixels) else whole
    yield from (np.ascontiguousarray(whole[row]) for row in rows)


def _parts(
    listing: Listing, member: int, first: ArrayPlace, numbers: Sequence[int]
) -> Iterator[Pixels | np.ndarray]:
    size = math.prod(first.shape)
    starts = (first.offset + number * size for number in numbers)
    if not listing.is_remote and (place := listing.byte_range(member)):
        yield from (Pixels(place.path, first._replace(offset=place.offset + n)) for n in starts)
        return
    if size > MAX_MEMBER_BYTES:
        raise VqtokError(
            f"{listing.place(member)}: is over the limit of 1 GiB for a member. Unpack it first."
        )
    with listing.open(member) as file:
        yield from (first._replace(offset=start).read(file) for start in starts)
