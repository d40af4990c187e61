"""The conda format: recipes, conda-build and rattler-build, and local channels."""
