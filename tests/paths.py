from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PUBLIC_DATA = ROOT.parent / "shared" / "data"
"""Public data sets, which are too large for the repository. Tests that need them skip without."""
