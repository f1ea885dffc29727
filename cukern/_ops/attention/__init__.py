"""Attention: the public functions, a NumPy reference, and portable and Hopper kernels."""

from cukern._ops.attention.api import attention, attention_backward, attention_varlen
from cukern._ops.attention.packed import attention_qkv

__all__ = ["attention", "attention_backward", "attention_qkv", "attention_varlen"]
