"""How work is divided and run: batches, tiles, precision, threads and worker processes."""
