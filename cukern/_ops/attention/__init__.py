"""Attention: the public function, a NumPy reference, and two CUDA kernels."""

from cukern._ops.attention.api import attention

__all__ = ["attention"]
