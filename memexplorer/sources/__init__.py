"""One module per thing watched. They write into the core."""
