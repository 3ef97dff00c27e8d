"""`skyrl-agent view`: a page that shows a run folder, and never writes to it."""
