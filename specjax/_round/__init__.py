"""One round: `_step.py` names its stages, and most other files are one of them."""
