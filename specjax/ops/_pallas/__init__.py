"""The public operations' kernels for NVIDIA GPUs."""
