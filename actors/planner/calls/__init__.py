"""Whether a proposed call may be sent, or be answered from another run."""
