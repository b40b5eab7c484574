"""Running machine code in this process."""
