"""The layers and caches that the built-in models and the draft heads share."""
