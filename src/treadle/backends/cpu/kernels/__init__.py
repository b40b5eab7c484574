"""Writing each kind of kernel with vectors and threads."""
