"""The commands, one module for each group. `affidavit.cli.main` lists the modules."""
