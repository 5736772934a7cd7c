"""Measuring models: reconstruction error, codebook usage and reports."""
