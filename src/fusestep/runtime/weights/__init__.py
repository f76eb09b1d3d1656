"""What an optimizer defines, and from that each weight's plan, program and state."""
