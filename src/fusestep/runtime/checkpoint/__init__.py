"""Saves and loads an optimizer. `loading.py` tells the way of every checkpoint that is loaded."""
