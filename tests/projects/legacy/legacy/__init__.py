__version__ = "3.0+vendor.cu117"
