"""Writing device code in the loop IR."""
