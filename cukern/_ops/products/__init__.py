"""Matrix products: cuBLAS for floats, and a plain kernel for the rest."""
