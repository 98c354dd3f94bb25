"""A seeded simulator: the real actors and store on a virtual clock and a faulty disk."""
