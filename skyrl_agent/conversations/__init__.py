"""Conversations to imitate: where they are read from, and how they become tokens."""
