"""Kernels in C++ and CUDA, and prebuilt ones."""
