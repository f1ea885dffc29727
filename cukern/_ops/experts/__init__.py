"""Grouped GEMMs, and the mixture of experts that is built on them."""
