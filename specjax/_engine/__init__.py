"""Runs requests: parsing them, starting a state, and the loops that call the round."""
