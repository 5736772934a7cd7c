"""Networks and quantizers as plain torch modules: tensors in, tensors out."""

from vqtok.nn.codebook import (
    CodebookUpdate,
    EMAUpdate,
    KMeansStart,
    LossUpdate,
    Revival,
    UniformStart,
)
from vqtok.nn.estimators import GradientEstimator, Rotation, StraightThrough, UnscaledRotation
from vqtok.nn.quantizers import Cosine, FiniteScalarQuantizer, Quantized, Quantizer, VectorQuantizer
from vqtok.nn.search import CodeSearch, nearest_codes

__all__ = [
    "CodeSearch",
    "CodebookUpdate",
    "Cosine",
    "EMAUpdate",
    "FiniteScalarQuantizer",
    "GradientEstimator",
    "KMeansStart",
    "LossUpdate",
    "Quantized",
    "Quantizer",
    "Revival",
    "Rotation",
    "StraightThrough",
    "UniformStart",
    "UnscaledRotation",
    "VectorQuantizer",
    "nearest_codes",
]
