"""The megakernel VM: its builder, its NumPy interpreter and its launcher."""
