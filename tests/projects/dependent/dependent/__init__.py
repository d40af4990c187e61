from plain import device_name

__all__ = ["device_name"]
