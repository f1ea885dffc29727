"""Attention: the public functions, a NumPy reference, and portable and Hopper kernels."""

from cukern._ops.attention.api import attention, attention_backward, attention_qkv, attention_varlen

__all__ = ["attention", "attention_backward", "attention_qkv", "attention_varlen"]
