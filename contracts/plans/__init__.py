"""What a flow declares, and the gates that turn it into a plan that may run."""
