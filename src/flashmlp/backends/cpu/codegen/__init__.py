"""Build LLVM IR, compile it and load the object code."""
