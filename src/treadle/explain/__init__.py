"""Reports on what the compiler made of a call."""
