"""One file for each family of optimizers: signatures, argument checks and rules."""
