"""Writes GitHub Actions workflows, and serves their jobs."""
