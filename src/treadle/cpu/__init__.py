"""Loop IR to machine code through LLVM, and the run time that the code needs."""
