"""Runs in the target's interpreter: Python 3.8+, with torch and the standard library only."""
