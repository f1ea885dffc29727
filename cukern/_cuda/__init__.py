"""Compiling and launching kernels. The only importer of CuPy and cuda.bindings, and only on first use."""
