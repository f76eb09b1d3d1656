"""A step and the application of another rule, each whole or not at all; and the gradients' norm."""
