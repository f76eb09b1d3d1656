"""Updates each weight as soon as its gradient is complete, and frees the gradient."""
