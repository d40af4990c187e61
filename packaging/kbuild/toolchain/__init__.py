"""Finding or fetching the compilers for a target."""
