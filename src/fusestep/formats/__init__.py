"""How weights and state are stored: each format is one decode and one encode, written in the IR."""
