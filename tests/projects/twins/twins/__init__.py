from pathlib import Path

import torch

LIBRARY = max(Path(__file__).parent.glob("_ops_*.so"))
torch.ops.load_library(str(LIBRARY))
