"""Checks for your own targets and drafters, toys to try them with, and assertions."""

__all__: list[str] = []
