from pathlib import Path

import torch

torch.ops.load_library(str(Path(__file__).with_name("libops.so")))
twice = torch.ops.cmake_stable.twice
