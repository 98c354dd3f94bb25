"""What the actors say to each other, and the channels that carry it."""
