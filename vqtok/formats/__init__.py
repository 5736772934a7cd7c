"""Files: bytes in, arrays out. Nothing here imports torch."""
