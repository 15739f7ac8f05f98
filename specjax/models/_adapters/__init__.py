"""Makes targets of other people's models."""
