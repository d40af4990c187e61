"""Trying a built artifact as its users will: installed, and away from its source."""
