"""The native functions. Each `emit_*` function writes IR into a `KernelBuilder`."""
