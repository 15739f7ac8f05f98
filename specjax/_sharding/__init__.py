"""Data and tensor parallelism on a device mesh."""
