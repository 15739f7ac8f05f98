"""One round of speculative decoding, a stage to a file. Start at `step.py`."""
