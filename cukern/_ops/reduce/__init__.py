"""Reductions over any axes: two kernels, for rows and for columns."""
