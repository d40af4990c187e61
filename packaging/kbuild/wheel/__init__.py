"""The wheel format: running a project's backend, and finishing what it makes."""
