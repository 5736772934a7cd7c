"""Data sets as people have them, as one stream of samples. Nothing here imports torch."""
