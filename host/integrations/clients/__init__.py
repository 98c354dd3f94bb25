"""What the `openai` and `anthropic` integrations share: governing a client's HTTP requests."""
