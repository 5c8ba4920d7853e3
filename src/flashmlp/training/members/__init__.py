"""Train the members of an ensemble: in memory, from a stream, batched on a GPU, and with checkpoints."""
