"""What one round hands to the next."""
