"""Helpers that know nothing of decoding."""
