"""Attention with precision="int8". kernels/attention/int8/quantize.cu describes the quantising."""
