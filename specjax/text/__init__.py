"""Text to tokens and back. Needs the `hub` extra."""
