"""Finding secrets in payloads and streams, and masking them."""
