"""Groups of ranks, and the operations that they do together."""
