"""Models: their shape, their files, and how one is found."""
