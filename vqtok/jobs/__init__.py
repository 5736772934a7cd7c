"""Whole jobs from files to files: one image, a folder tree or a pack."""
