"""Reads the settings and tables that users write, and words their mistakes."""
