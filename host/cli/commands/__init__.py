"""The commands, one module for each group. `affidavit.cli.syntax` names the modules."""
