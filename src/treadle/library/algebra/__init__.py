"""Products, polynomials and signals."""
