"""The compiled back end. Imports point down this list: `runtime`, `lowering`, `kernels`, `codegen`."""
