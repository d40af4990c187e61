"""The sphere renderer against worked examples, the dense reference and finite differences."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pulsar_scenes import INPUTS, converted, image_and_gradients, make_scene
from torch.testing import assert_close

import kernels_py
from kernels_py.pulsar import Renderer

pytestmark = pytest.mark.filterwarnings("ignore:an axis-angle", "ignore:with gamma below")
native_only = pytest.mark.backends("native")


@pytest.fixture
def assert_matches(oracle):
    """Image, gradients, hit counts and forward info agree with the dense reference's, in float64."""

    def check(renderer, scene):
        on_cpu = converted(scene, "cpu")
        expected = oracle(image_and_gradients, renderer, on_cpu)
        assert_close(image_and_gradients(renderer, scene), expected, rtol=1e-7, atol=1e-8, check_device=False)
        with torch.no_grad():
            assert torch.equal(renderer(**scene, mode=1).cpu(), oracle(renderer, **on_cpu, mode=1))
            image, info = renderer(**scene, return_forward_info=True)
            expected_info = oracle(renderer, **on_cpu, return_forward_info=True)[1]
        assert_close(image.cpu(), expected["image"])
        assert_close(info.cpu(), expected_info, equal_nan=True)
        ids = Renderer.sphere_ids_from_result_info_nograd
        assert torch.equal(ids(info).cpu(), ids(expected_info))

    return check


def red_sphere(device, focal=1.0):
    tensors = {
        "vert_pos": [[0, 0, 5]],
        "vert_col": [[1, 0, 0]],
        "vert_rad": [1],
        "opacity": [1],
        "cam_params": [0, 0, 0, 0, 0, 0, focal, 0.3],
    }
    scene = {
        k: torch.tensor(v, dtype=torch.float32, device=device, requires_grad=True) for k, v in tensors.items()
    }
    return scene | {"gamma": 1.0, "min_depth": 2.0, "max_depth": 10.0}


# ---- Values worked out by hand


def test_perspective_example(device, backend):
    scene, renderer = red_sphere(device), Renderer(3, 3, 1, n_track=2)
    image, info = renderer(**scene, return_forward_info=True)
    assert image[1, 1].tolist() == pytest.approx([1, 0.3208, 0.3208], abs=1e-4)
    assert image[1, 2, 1].item() == pytest.approx(0.4882, abs=1e-4)
    assert info.shape == (3, 3, 7)
    assert not info.requires_grad
    assert info[1, 1, [0, 1, 2, 4, 6]].tolist() == pytest.approx([0.75, 1.4724, 4, 4, -1], abs=1e-4)
    ids = Renderer.sphere_ids_from_result_info_nograd(info)
    assert (ids.dtype, ids.shape, ids[0, 1, 1].tolist()) == (torch.int32, (1, 3, 3, 2), [0, -1])
    assert Renderer.depth_map_from_result_info_nograd(info)[1, 2].item() == pytest.approx(4.1077, abs=1e-4)

    image[1, 1, 1].backward()
    assert scene["vert_pos"].grad[0].tolist() == pytest.approx([0, 0, 0.02724], abs=1e-5)
    assert scene["opacity"].grad.item() == pytest.approx(-0.3813, abs=1e-4)
    assert scene["cam_params"].grad.isfinite().all()
    faint = renderer(**scene | {"opacity": scene["opacity"] / 2})
    assert faint[1, 1, 1].item() == pytest.approx(0.5789, abs=1e-4)


def test_orthographic_example(device, backend):
    image = Renderer(3, 3, 1, orthogonal_projection=True)(**red_sphere(device, focal=0))
    assert image[..., 1].diagonal().tolist() == pytest.approx([0.3755, 0.3371, 0.3371], abs=1e-4)


def test_orientation(device, backend):
    """Up in the world is towards row 0, and a positive offset moves the picture left."""
    scene = red_sphere(device) | {"vert_rad": torch.tensor([0.01], device=device)}
    scene["vert_pos"] = torch.tensor([[1.0, 0.5, 5]], device=device)
    for offsets, pixel in ([0, 0], [2, 6]), ([1.9, -1.9], [3, 5]):
        scene["cam_params"] = torch.tensor([0, 0, 0, 0, 0, 0, 1, 0.9, *offsets], device=device)
        assert Renderer(9, 7, 1)(**scene, mode=1)[..., 0].nonzero().tolist() == [pixel]


def test_transparent_sphere_can_become_visible(device, backend):
    scene = red_sphere(device) | {"opacity": torch.zeros(1, device=device, requires_grad=True)}
    image = Renderer(3, 3, 1)(**scene)
    assert_close(image, torch.ones_like(image))
    image[1, 1, 1].backward()
    assert scene["opacity"].grad.item() == pytest.approx(-1, abs=1e-4)


def test_default_min_depth_with_a_long_lens(device, backend):
    scene = red_sphere(device, focal=64) | {"min_depth": 0.0, "max_depth": 100.0}
    for z, hits in (64.5, 0), (65.5, 1):
        scene["vert_pos"] = torch.tensor([[0, 0, z]], device=device)
        assert Renderer(3, 3, 1)(**scene, mode=1)[1, 1].item() == hits


# ---- The dense reference and finite differences


@native_only
@pytest.mark.parametrize("ortho", [False, True])
@pytest.mark.parametrize(("size", "right", "rotate_first"), [(8, 0, 0), (10, 1, 1), (11, 1, 0), (13, 0, 1)])
def test_cameras(device, backend, assert_matches, ortho, size, right, rotate_first):
    scene = make_scene(device, batch=(2,), size=size, ortho=ortho, right=right) | {
        "first_R_then_T": rotate_first
    }
    assert_matches(Renderer(37, 21, 40, ortho, right), scene)


@native_only
@pytest.mark.parametrize("channels", [1, 4, 5, 16, 19])
def test_channels(device, backend, assert_matches, channels):
    assert_matches(Renderer(20, 18, 40, n_channels=channels), make_scene(device, channels=channels))


@native_only
@pytest.mark.parametrize(("width", "height"), [(1, 1), (1, 70), (70, 1), (33, 17), (130, 75)])
def test_image_sizes(device, backend, assert_matches, width, height):
    """The largest has spheres for every size of GPU team."""
    assert_matches(Renderer(width, height, 12), make_scene(device, spheres=12, radius=4) | {"min_depth": 0.0})


@native_only
@pytest.mark.parametrize(
    "options",
    [
        {"percent_allowed_difference": 0.01, "gamma": 0.05},
        {"percent_allowed_difference": 0.3},
        {"percent_allowed_difference": 0.9, "gamma": 1.0},
        {"max_n_hits": 1},
        {"max_n_hits": 7, "percent_allowed_difference": 0.1},
        {"gamma": 1e-5},
    ],
    ids=str,
)
def test_early_stopping(device, backend, assert_matches, options):
    scene = make_scene(device, spheres=700, radius=2)
    renderer = Renderer(18, 11, 700, n_track=128 if "gamma" in options else 3)
    assert not torch.allclose(renderer(**scene), renderer(**scene | options))
    assert_matches(renderer, scene | options)


@native_only
def test_wide_angle(device, backend, assert_matches):
    """Spheres beside and behind the camera, whose outlines are hyperbolas or nothing."""
    scene = make_scene(device, spheres=300, radius=2) | {"min_depth": 0.0}
    with torch.no_grad():
        scene["vert_pos"][:, 2] -= 7
        scene["cam_params"][6] = 0.04
    assert_matches(Renderer(24, 20, 300), scene)


@native_only
def test_equal_depths_go_by_index(device, backend, assert_matches):
    scene = make_scene(device, spheres=200) | {"max_n_hits": 3}
    with torch.no_grad():
        scene["vert_pos"][:] = scene["vert_pos"][:4].repeat(50, 1)
        scene["vert_rad"][:] = 1.5
    assert_matches(Renderer(16, 12, 200), scene)


@native_only
def test_unseen_spheres_reach_nothing(device, backend, assert_matches):
    scene = make_scene(device)
    with torch.no_grad():
        scene["vert_pos"][:3, 0] = torch.tensor([math.nan, math.inf, 1e30])
        scene["vert_pos"][3] = scene["cam_params"][:3]
        scene["vert_col"][:4] = math.nan
        scene["opacity"][4:10] = 0
    assert_matches(Renderer(16, 12, 40), scene)


@native_only
@pytest.mark.parametrize(("ortho", "channels"), [(False, 3), (True, 3), (False, 7), (False, 20)])
def test_float32(device, backend, oracle, ortho, channels):
    scene = make_scene(device, 30, channels, ortho=ortho, radius=3, dtype=torch.float32) | {"min_depth": 0.0}
    renderer = Renderer(100, 70, 30, ortho, n_channels=channels)
    expected = oracle(image_and_gradients, renderer, converted(scene, torch.float64))
    actual = image_and_gradients(renderer, scene)
    assert_close(actual["image"].double(), expected["image"], rtol=0, atol=2e-3)
    for name in expected:
        assert actual[name].dtype == torch.float32
        assert (actual[name] - expected[name]).norm() < 2e-3 * expected[name].norm(), name


@native_only
def test_small_distant_spheres_keep_their_precision(device, backend, oracle):
    scene = make_scene(device, dtype=torch.float32) | {"min_depth": 9e4, "max_depth": 11e4, "gamma": 1.0}
    with torch.no_grad():
        scene["vert_pos"][:, 2] += 1e5
        scene["cam_params"][:] = torch.tensor([0, 0, 0, 0, 0, 0, 1e4, 1])
    renderer = Renderer(40, 30, 40)
    expected = oracle(renderer, **converted(scene, torch.float64))
    assert expected.std((0, 1)).min() > 0.01
    assert_close(renderer(**scene).double(), expected, rtol=0, atol=1e-4)


@native_only
@pytest.mark.parametrize(
    ("ortho", "size", "rotation"), [(False, 8, 0), (False, 8, 20), (False, 13, 1), (True, 11, 1)]
)
def test_finite_differences(device, backend, ortho, size, rotation):
    scene = make_scene(device, spheres=5, channels=2, size=size, ortho=ortho, radius=3)
    renderer, focal = Renderer(7, 5, 5, ortho, n_channels=2), 6 if size == 8 else 9
    with torch.no_grad():
        scene["cam_params"][5 if rotation > 1 else slice(3, 6)] *= rotation

    def render(*tensors):
        varied = scene | dict(zip(INPUTS, tensors, strict=True))
        if ortho:  # its focal length must stay 0
            varied["cam_params"] = varied["cam_params"] * (torch.arange(size, device=device) != focal)
        return renderer(**varied, first_R_then_T=size > 8)

    assert renderer(**scene, mode=1).sum() > 5
    assert torch.autograd.gradcheck(render, [scene[name] for name in INPUTS])


def test_reference_in_chunks(monkeypatch, oracle):
    scene, renderer = make_scene("cpu"), Renderer(9, 8, 40)
    whole = oracle(image_and_gradients, renderer, scene)
    monkeypatch.setattr(kernels_py.pulsar.reference, "_CHUNK_PAIRS", 1000)
    assert_close(oracle(image_and_gradients, renderer, scene), whole)


def test_older_processors_give_the_same_image(run_python):
    code = """
        import torch, kernels_py
        torch.manual_seed(0)
        pos = (torch.rand(99, 3) * 4 + torch.tensor([-2, -2, 5])).requires_grad_()
        cam = torch.tensor([0, 0, 0, 0, 0, 0, 1, 1.0])
        image = kernels_py.pulsar.Renderer(35, 35, 99)(pos, torch.rand(99, 3), torch.rand(99), cam, 0.1, 10)
        image.square().sum().backward()
        print(image.double().sum().item(), f"{pos.grad.abs().sum():.4g}")
    """
    narrow, wide = run_python(code, ATEN_CPU_CAPABILITY="default"), run_python(code)
    assert narrow.stdout == wide.stdout != "", narrow.stderr


# ---- Extremes


@pytest.mark.parametrize(("batch", "spheres"), [((), 0), ((2,), 0), ((0,), 3)])
def test_nothing_to_draw(device, backend, batch, spheres):
    scene = make_scene(device, spheres=spheres, batch=tuple(max(size, 1) for size in batch))
    if batch:
        scene |= {name: scene[name][: batch[0]] for name in INPUTS[:5]}
    renderer = Renderer(5, 4, 3)
    results = image_and_gradients(renderer, scene)
    assert_close(results["image"], scene["bg_col"].expand(*batch, 4, 5, 3))
    assert not results["cam_params"].any()
    info = renderer(**scene, return_forward_info=True)[1]
    assert (Renderer.sphere_ids_from_result_info_nograd(info) == -1).all()
    assert_close(info[..., :3], info.new_tensor([5e-6, 1, -1]).expand_as(info[..., :3]))


@native_only
def test_a_million_spheres_in_one_pixel(device, backend):
    count = 1_000_000
    pos = torch.rand(count, 3, device=device) * torch.tensor([0.01, 0.01, 2], device=device)
    pos[:, 2] += 5
    col = torch.rand(count, 3, device=device, requires_grad=True)
    scene = red_sphere(device) | {
        "vert_pos": pos,
        "vert_col": col,
        "vert_rad": torch.full_like(pos[:, 0], 0.01),
    }
    scene |= {"opacity": None, "percent_allowed_difference": 0}
    renderer = Renderer(3, 3, count)
    assert renderer(**scene, mode=1).flatten().tolist() == [0, 0, 0, 0, count, 0, 0, 0, 0]
    renderer(**scene).sum().backward()
    assert col.grad.min() > 0
    assert col.grad[:, 0].sum().item() == pytest.approx(1, abs=0.02)  # a float32 sum of a million weights


@native_only
@pytest.mark.parametrize(
    ("width", "height"), [(7680, 40), (40, 4320), pytest.param(7680, 4320, marks=pytest.mark.full)]
)
def test_one_sphere_covers_the_image(device, backend, width, height):
    scene = red_sphere(device) | {"vert_col": torch.zeros(1, 1, device=device, requires_grad=True)}
    scene["cam_params"] = torch.tensor([0, 0, 0, 0, 0, 0, 1, 0.2 * width / max(width, height)], device=device)
    image = Renderer(width, height, 1, n_channels=1)(**scene)
    assert image.shape == (height, width, 1)
    assert image.max() < 0.9
    assert_close(image, image.flip(0, 1))
    image.sum().backward()
    assert_close(scene["vert_col"].grad[0, 0], (1 - image).sum(), rtol=1e-3, atol=0)


@native_only
def test_batch_beyond_the_grid_limit(gpu, oracle):
    scene = make_scene(gpu, spheres=2, batch=(2,), radius=4) | {"min_depth": 0.0}
    scene |= {name: torch.cat([scene[name]] * 35_000) for name in INPUTS[:5]}
    renderer = Renderer(2, 2, 2)
    assert_close(image_and_gradients(renderer, scene), oracle(image_and_gradients, renderer, scene))


@pytest.mark.parametrize(("spheres", "radius"), [(70_000, 0.3), (9000, 6)])
def test_a_crowd_on_the_gpu_matches_the_cpu(gpu, spheres, radius):
    """Too many for the dense reference: several rounds through the bit sets, and large ones for waves."""
    scene = make_scene(gpu, spheres, batch=(2,), radius=radius) | {"min_depth": 0.0}
    scene["percent_allowed_difference"] = 0.02 if radius < 1 else 0.0
    renderer = Renderer(120, 90, spheres)
    expected = image_and_gradients(renderer, converted(scene, "cpu"))
    assert_close(image_and_gradients(renderer, scene), expected, rtol=1e-6, atol=1e-7, check_device=False)


@native_only
def test_backward_uses_the_weights_of_forward(device, backend):
    """At the smallest gamma, one bit of difference in a depth would move a weight by a percent."""
    scene = make_scene(device, spheres=3000, dtype=torch.float32) | {"gamma": 1e-5}
    image = Renderer(160, 120, 3000)(**scene)
    colours, background = torch.autograd.grad(image.sum(), [scene["vert_col"], scene["bg_col"]])
    assert_close(
        (colours * scene["vert_col"]).sum(0) + background * scene["bg_col"],
        image.sum((0, 1)),
        rtol=1e-5,
        atol=0,
    )


# ---- As a PyTorch operator


@native_only
def test_repeats_bit_for_bit(device, backend, deterministic):
    scene, renderer = make_scene(device, spheres=3000, radius=3, dtype=torch.float32), Renderer(120, 90, 3000)
    assert_close(image_and_gradients(renderer, scene), image_and_gradients(renderer, scene), rtol=0, atol=0)


@native_only
def test_strided_inputs_and_defaults(device, backend):
    scene, renderer = make_scene(device, batch=(2,)), Renderer(12, 10, 40)
    ones = scene | {name: torch.ones_like(scene[name], requires_grad=True) for name in ("opacity", "bg_col")}
    strided = scene | {name: torch.stack([scene[name]] * 2, -1)[..., 0] for name in INPUTS}
    assert_close(image_and_gradients(renderer, strided), image_and_gradients(renderer, scene))
    del scene["opacity"], scene["bg_col"]
    defaults, explicit = image_and_gradients(renderer, scene), image_and_gradients(renderer, ones)
    assert_close(defaults, {name: explicit[name] for name in defaults})


def test_autocast(device, backend):
    scene, renderer = make_scene(device, dtype=torch.float32), Renderer(12, 10, 40)
    colours = scene["vert_col"].bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        image = renderer(**scene | {"vert_col": colours})
    assert_close(image, renderer(**scene | {"vert_col": colours.float()}))


def test_opcheck(device):
    scene = make_scene(device, spheres=6, batch=(2,), dtype=torch.float32)
    operators, inputs = torch.ops.kernels_py, [scene[name] for name in INPUTS]
    arguments = (*inputs, 6, 5, False, False, False, 0.2, 0.0, 12.0, 1e-6, 0.01, 99, 2, False)
    torch.library.opcheck(operators.pulsar_render.default, arguments)
    image, _, _, views, *state = (tensor.detach() for tensor in operators.pulsar_render(*arguments))
    plain = [tensor.detach() for tensor in inputs[:5]]
    arguments = (torch.rand_like(image), *plain, views, image, *state, 6, 5, True)
    torch.library.opcheck(operators.pulsar_backward.default, arguments)


def test_compiles(device, backend):
    torch.compiler.reset()
    renderer = Renderer(12, 10, 99)
    compiled = torch.compile(renderer, fullgraph=True, backend="aot_eager")
    for spheres in (20, 30) if backend == "native" else (20,):
        scene = make_scene(device, spheres=spheres)
        assert_close(image_and_gradients(compiled, scene), image_and_gradients(renderer, scene))
    if backend == "native":
        with pytest.raises(ValueError, match="radius"):
            compiled(**scene | {"vert_rad": (-scene["vert_rad"]).detach().requires_grad_()})


@pytest.mark.parametrize("spheres", [40, 30_000])
def test_cuda_graph(gpu, assert_replays, spheres):
    scene, renderer = make_scene(gpu, spheres, dtype=torch.float32), Renderer(40, 30, spheres)

    def step():
        fresh = converted(scene, gpu)
        image = renderer(**fresh)
        return image.detach(), torch.autograd.grad(image.square().sum(), [fresh[name] for name in INPUTS])

    assert_replays(step, scene["vert_rad"])


@pytest.mark.device_assert
def test_bad_value_in_a_cuda_graph(gpu, run_python):
    process = run_python("""
        import torch, kernels_py
        torch.set_default_device("cuda")
        ones, radii, cam = torch.ones(1, 3), torch.ones(1), torch.tensor([0, 0, 0, 0, 0, 0, 1, 1.0])
        renderer = kernels_py.pulsar.Renderer(3, 3, 1)
        renderer(ones, ones, radii, cam, 0.1, 10)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            renderer(ones, ones, radii, cam, 0.1, 10)
        radii.zero_()
        graph.replay()
        torch.cuda.synchronize()
    """)
    assert process.returncode != 0
    assert "pulsar: a radius" in process.stdout + process.stderr


def test_memory_follows_the_scene(gpu):
    scene = make_scene(gpu, dtype=torch.float32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    image_and_gradients(Renderer(64, 64, 10**9), scene)
    assert torch.cuda.max_memory_allocated() - before < 1 << 20


def test_loads_a_pytorch3d_checkpoint():
    Renderer(4, 4, 1).load_state_dict({"device_tracker": torch.ones(1)})


EXAMPLE = Path(__file__).parent.parent.parent / "kernels_py/examples/pulsar_recover.py"


@pytest.mark.full
@pytest.mark.skipif(not EXAMPLE.exists(), reason="needs the source tree")
def test_example_recovers_scene_and_camera(device, tmp_path):
    command = [sys.executable, EXAMPLE, "--device", device.type, "--out", tmp_path]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    colour_error, miss_before, miss_after = map(float, re.findall(r"\d+\.\d+", output))
    assert colour_error < 0.01
    assert miss_after < miss_before / 10
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pulsar_camera.png", "pulsar_scene.png"]


# ---- Errors and warnings


@pytest.mark.parametrize(
    "options",
    [
        {"width": 0},
        {"width": 2.5},
        {"height": 1 << 19},
        {"max_num_balls": 0},
        {"background_normalized_depth": 1},
        {"n_channels": 0},
        {"n_track": 129},
    ],
    ids=str,
)
def test_bad_construction(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Renderer(**{"width": 4, "height": 4, "max_num_balls": 1} | options)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("vert_pos", [[0, 0]], "vert_pos"),
        ("vert_pos", [[0, 0, 5]] * 2, "max_num_balls"),
        ("vert_pos", [[[0, 0, 5]]], "vert_(col|rad)"),
        ("vert_col", [[1, 0]], "n_channels"),
        ("vert_col", [[1, 0, 0]] * 2, "vert_col"),
        ("vert_rad", [[1]], "vert_rad"),
        ("vert_rad", None, "vert_rad must be a tensor"),
        ("bg_col", [1, 1], "bg_col"),
        ("cam_params", [0] * 9, "8, 10, 11 or 13"),
        ("gamma", 2.0, "gamma"),
        ("gamma", math.nan, "gamma"),
        ("max_depth", 2.0, "max_depth"),
        ("max_depth", math.inf, "max_depth"),
        ("min_depth", -1.0, "min_depth"),
        ("percent_allowed_difference", 1.0, "percent_allowed_difference"),
        ("max_n_hits", 0, "max_n_hits"),
        ("mode", 2, "mode"),
    ],
)
def test_bad_arguments(device, backend, name, value, message):
    value = torch.tensor(value, dtype=torch.float32, device=device) if isinstance(value, list) else value
    with pytest.raises(ValueError, match=message):
        Renderer(3, 3, 1)(**red_sphere(device) | {name: value})


def test_bad_dtypes(device, backend):
    scene = red_sphere(device)
    with pytest.raises(ValueError, match="float16"):
        Renderer(3, 3, 1)(**converted(scene, torch.float16))
    with pytest.raises(ValueError, match="vert_col has dtype float64"):
        Renderer(3, 3, 1)(**scene | {"vert_col": scene["vert_col"].double()})


def test_mixed_devices(gpu):
    with pytest.raises(ValueError, match="cam_params must have the same device"):
        Renderer(3, 3, 1)(**red_sphere(gpu) | {"cam_params": red_sphere("cpu")["cam_params"]})


BAD_VALUES = [
    ({"vert_rad": [1e-7]}, "radius"),
    ({"vert_rad": [math.nan]}, "radius"),
    ({"opacity": [1.5]}, "opacity"),
    ({"cam_params": [0, 0, 0, 0, 0, 0, 0, 1]}, "focal length must be above"),
    ({"cam_params": [0, 0, 0, 0, 0, 0, 1, 1], "ortho": True}, "focal length must be 0"),
    ({"cam_params": [0, 0, 0, 0, 0, 0, 1, 0]}, "sensor width"),
    ({"cam_params": [0, 0, 0, math.nan, 0, 0, 1, 1]}, "finite"),
    ({"cam_params": [0, 0, 0, 1, 0, 0, 2, 0, 0, 1, 1]}, "parallel"),
    ({"min_depth": 1.0}, "min_depth"),
    ({"min_depth": 0.0, "max_depth": 0.5}, "max_depth"),
]


def assert_refused(device):
    for changes, message in BAD_VALUES:
        scene = red_sphere(device)
        for name, value in changes.items():
            scene[name] = scene["vert_col"].new_tensor(value) if isinstance(value, list) else value
        with pytest.raises(ValueError, match=message):
            Renderer(3, 3, 1, scene.pop("ortho", False))(**scene)


@native_only
def test_bad_values(device, backend):
    """Exceptions on a GPU too, which leave the process usable."""
    assert_refused(device)
    assert Renderer(3, 3, 1)(**red_sphere(device)).isfinite().all()


def test_bad_values_on_the_torch_backend(oracle):
    oracle(assert_refused, "cpu")


def test_hit_counts_have_no_gradient(device, backend):
    counts, info = Renderer(3, 3, 1)(**red_sphere(device), mode=1, return_forward_info=True)
    assert info is None
    assert counts.shape == (3, 3, 1)
    with pytest.raises(ValueError, match="mode=1"):
        counts.sum().backward()


@native_only
def test_warnings(device, backend):
    renderer, scene = Renderer(3, 3, 1), red_sphere(device) | {"gamma": 1e-4, "max_depth": 2e4}
    with pytest.warns(UserWarning) as caught:
        renderer(**scene)
        renderer(**scene)
    counts = [
        sum(word in str(warning.message) for warning in caught)
        for word in ("max_depth", "axis-angle", "gamma")
    ]
    assert counts == [2, 1, 1]
