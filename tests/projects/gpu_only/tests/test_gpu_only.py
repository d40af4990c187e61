import gpu_only_cuda
import pytest
import torch


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_loads_beside_a_gpu_tensor():
    assert torch.ones(1, device="cuda").item() == 1
    assert gpu_only_cuda.__name__ == "gpu_only_cuda"
