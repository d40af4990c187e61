import torch
import twins


def test_the_loaded_twin_was_compiled_with_its_own_macros():
    assert (torch.ops.twins.cuda_version() > 0) == ("cuda" in twins.LIBRARY.name)
