"""Serialization, checksums, atomic writes, checkpoints and migrations of stored data."""
