"""Saves and loads an optimizer. A checkpoint is torch's: plain tensors and numbers."""
