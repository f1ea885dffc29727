"""Language models: their configs, weights and generation."""
