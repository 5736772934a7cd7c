"""Files on disks and at URLs: atomic writes, locks, records and .npy headers."""
