"""The parts of the Context Compiler."""
