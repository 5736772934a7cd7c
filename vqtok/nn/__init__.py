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
from vqtok.nn.lookup import nearest_codes
from vqtok.nn.quantizers import Cosine, Quantized, Quantizer, SimVQ, VectorQuantizer
from vqtok.nn.scalar import FiniteScalarQuantizer, LookupFreeQuantizer
from vqtok.nn.search import CodeSearch

__all__ = [
    "CodeSearch",
    "CodebookUpdate",
    "Cosine",
    "EMAUpdate",
    "FiniteScalarQuantizer",
    "GradientEstimator",
    "KMeansStart",
    "LookupFreeQuantizer",
    "LossUpdate",
    "Quantized",
    "Quantizer",
    "Revival",
    "Rotation",
    "SimVQ",
    "StraightThrough",
    "UniformStart",
    "UnscaledRotation",
    "VectorQuantizer",
    "nearest_codes",
]
