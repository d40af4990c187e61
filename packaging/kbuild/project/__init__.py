"""The project to build: getting its source, staging a copy, and reading what it declares."""
