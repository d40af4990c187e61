"""Puts the artifacts of an output folder where installers find them."""
