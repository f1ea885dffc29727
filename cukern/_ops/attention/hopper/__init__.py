"""Launches the kernels in kernels/attention/hopper/."""
