"""The groups of methods that make up `af.Runtime`."""
