"""Training on an NVIDIA GPU: a plan becomes a few fused kernels, replayed as CUDA graphs."""
