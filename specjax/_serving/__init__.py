"""Requests that come and go in the rows of a running state."""
