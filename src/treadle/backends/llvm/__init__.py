"""Loop IR to object code, through LLVM."""
