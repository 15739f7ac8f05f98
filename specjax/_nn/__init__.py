"""The layers and the KV cache that the built-in models and the draft heads share."""
