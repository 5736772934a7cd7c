"""Plumbing for files: atomic writes, locks, records and .npy headers."""
