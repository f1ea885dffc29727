"""Language models: their configs, weights, checkpoints and generation."""
