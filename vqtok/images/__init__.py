"""Pictures: bytes in, pixels out, and back. Nothing here imports torch."""
