"""What must hold for an open run to go on under new code."""
