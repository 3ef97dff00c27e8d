"""What every sandbox does alike."""

TIMED_OUT, CANNOT_RUN = 124, 126
"""Exit codes, as `timeout` and a shell give them."""
OUTPUT_LIMIT = 4 << 20
"""Bytes kept of each stream on this machine: the first half and the last."""
LOG_FOLDERS = ("/logs/agent", "/logs/verifier", "/logs/artifacts")
