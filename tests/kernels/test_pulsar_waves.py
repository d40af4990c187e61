"""The renderer's HIP kernels, compiled for the host and run with waves of 32 and of 64 lanes.

This tests the ballots, scans and reductions at both widths. It is not a run on AMD hardware.
"""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from pulsar_scenes import INPUTS, image_and_gradients, incoming_gradient, make_scene
from torch.testing import assert_close

from kernels_py.pulsar import Renderer

HOST_GPU = Path(__file__).with_name("host_gpu")
CSRC = Path(__file__).parent.parent.parent / "csrc"

pytestmark = [
    pytest.mark.skipif(not CSRC.is_dir(), reason="needs the sources in csrc/"),
    pytest.mark.filterwarnings("ignore:an axis-angle"),
]


@pytest.fixture(scope="module", params=[32, 64])
def kernels(request, tmp_path_factory):
    folder, lanes = tmp_path_factory.mktemp("waves"), request.param
    # The launch is the only line that is not C++.
    header, launches = re.subn(
        r"kernel<<<.*>>>\(arguments\.\.\.\)",
        "host_gpu::run(grid.blocks, grid.threads, [&] { kernel(arguments...); })",
        (CSRC / "common/gpu.cuh").read_text(),
    )
    assert launches == 1
    (folder / "common").mkdir()
    (folder / "common/gpu.cuh").write_text(header)
    flags = ["-std=c++20", "-Og", "-w", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    flags += [
        "-D__HIP__",
        "-D__HIP_DEVICE_COMPILE__",
        "-D_Float16=short",
        "-D__GFX9__" if lanes == 64 else "-D__GFX11__",
    ]
    flags += [f"-I{path}" for path in (folder, HOST_GPU, CSRC)]
    subprocess.run(
        [os.environ.get("CXX", "c++"), *flags, HOST_GPU / "pulsar.cpp", "-o", folder / "pulsar.so"],
        check=True,
    )
    return ctypes.CDLL(folder / "pulsar.so").render_and_differentiate, lanes


def array(kind, values):
    return (kind * len(values))(*values)


@pytest.mark.parametrize(
    ("width", "height", "batch", "spheres", "channels", "radius", "allowed"),
    [
        pytest.param(110, 70, 2, 70, 5, 5, 0.0, id="teams of every size"),
        pytest.param(33, 17, 1, 900, 3, 2, 0.05, id="full tiles that stop early"),
        pytest.param(64, 16, 1, 34_000, 1, 0.1, 0.0, id="several rounds of bits"),
        pytest.param(2100, 2, 1, 130, 4, 9, 0.0, id="more strips than lanes"),
    ],
)
def test_matches_the_cpu_kernels(kernels, width, height, batch, spheres, channels, radius, allowed):
    run, lanes = kernels
    scene = make_scene("cpu", spheres, channels, (batch,), size=13, radius=radius)
    scene |= {"min_depth": 0.0, "percent_allowed_difference": allowed}
    renderer = Renderer(width, height, spheres, n_channels=channels)
    expected = image_and_gradients(renderer, scene)
    del expected["bg_col"]  # computed in Python
    expected_info = renderer(**scene, return_forward_info=True)[1]

    actual = {name: torch.full_like(tensor, torch.nan) for name, tensor in expected.items()}
    info = torch.zeros_like(expected_info)
    tensors = [*(scene[name] for name in INPUTS), incoming_gradient(expected["image"]), *actual.values()]
    width_run = run(
        array(ctypes.c_int, [batch, spheres, width, height, channels, 13, renderer.n_track]),
        array(ctypes.c_double, [scene["gamma"], scene["min_depth"], scene["max_depth"], allowed]),
        array(ctypes.c_void_p, [tensor.data_ptr() for tensor in tensors]),
        ctypes.c_void_p(info.data_ptr()),
    )
    assert width_run == lanes
    assert_close(actual, expected)
    assert_close(info, expected_info, equal_nan=True)
    ids = Renderer.sphere_ids_from_result_info_nograd
    assert torch.equal(ids(info), ids(expected_info))
