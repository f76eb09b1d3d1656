"""The command line: `python -m fusestep`. Its commands and flags are public; these modules are not."""
