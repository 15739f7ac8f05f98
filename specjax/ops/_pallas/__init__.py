"""Kernels for NVIDIA GPUs, on Pallas's Mosaic GPU backend. Pallas loads when one is first traced.

A program is 128 CUDA threads. They all run the scalar code, and each holds its own lanes of a
vector. No two programs touch a cell that one of them writes, whatever the indices.
"""
