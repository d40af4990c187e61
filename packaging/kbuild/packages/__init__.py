"""Python packages: where they come from, and the environments that hold them."""
