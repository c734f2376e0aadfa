"""Compile kernels, and run them: on a GPU, or for tests in the kernel language's interpreter."""
