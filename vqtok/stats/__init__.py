"""Reconstruction error, codebook usage, and the ways to show them."""
