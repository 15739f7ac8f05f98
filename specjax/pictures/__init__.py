"""Pictures of rounds and results: HTML in a notebook, text in a terminal."""
