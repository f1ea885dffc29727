"""Elementwise operators: one table, one engine and two kernels."""
