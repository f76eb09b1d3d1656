"""Runs programs on checked tensors: pointers, numbers, phases, devices and torch calls between passes."""
