"""The planner: owns plans, each run's state machine, authority tokens and the budget ledger."""
