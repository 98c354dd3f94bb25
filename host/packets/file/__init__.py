"""A packet as bytes: its container, layout and signature."""
