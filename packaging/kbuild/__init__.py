"""Build, test, audit, benchmark and publish PyTorch extensions."""

__version__ = "0.1.0"
