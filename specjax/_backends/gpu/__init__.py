"""What GPU kernels are built from, on Pallas's Mosaic GPU backend. Pallas is imported on first use.

A program is 128 CUDA threads. They all run the scalar code, and each holds its own lanes of a
vector. No two programs touch a cell that one of them writes, whatever the indices.
"""
