"""Work that ran elsewhere: reading it from traces and transcripts, and recording it as a run."""
