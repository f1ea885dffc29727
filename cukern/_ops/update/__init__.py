"""Updates of many tensors in one launch: Adam and gradient clipping."""
