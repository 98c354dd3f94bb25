"""The five actors and the messages between them."""
