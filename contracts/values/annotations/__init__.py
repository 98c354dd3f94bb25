"""What annotations say: reading them, holding values to them, and building values from them."""
