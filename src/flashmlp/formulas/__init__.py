"""The mathematics: activations, losses, optimizers, schedules and initializers."""
