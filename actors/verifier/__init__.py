"""The verifier: owns checks, guards, findings and arbitration."""
