"""The operators, one module or folder for each family."""
