"""Launches the kernels in kernels/attention/mma/."""
