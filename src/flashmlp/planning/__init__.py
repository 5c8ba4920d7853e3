"""From an architecture to a plan: the backward pass, the update and the lowering."""
