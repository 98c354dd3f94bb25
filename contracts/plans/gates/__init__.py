"""The rules of the resolution and authority gates."""
