import torch

from ._C import device_name

__all__ = ["device_name", "torch"]
