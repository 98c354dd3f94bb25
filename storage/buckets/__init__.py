"""Named objects in a folder or on S3."""
