"""What carries out `replay` and `replay_all`."""
