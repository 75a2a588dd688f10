"""Centred, mergeable summaries of data."""
