"""llama.cpp's GGUF files, presented as checkpoints in the Hugging Face layout."""
