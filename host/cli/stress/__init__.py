"""`affidavit stress`: a synthetic load, and what it measures."""
