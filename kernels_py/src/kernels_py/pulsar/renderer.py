"""The public module."""

import math
import operator
import warnings
from typing import Any

import torch
from torch import Tensor

from kernels_py.backends import Backend, Operator
from kernels_py.checks import ArgumentError
from kernels_py.pulsar import native, reference
from kernels_py.pulsar.scene import Settings

_MAX_SIDE = 1 << 18
_MAX_CHANNELS = 1 << 16
_MAX_HITS = (1 << 31) - 1  # more than there can be spheres

_render = Operator("pulsar", reference=reference.render, native=Backend(native.render), autocast_float32=True)


def _require(holds: bool, name: str, value: object, rule: str) -> None:
    if not holds:
        raise ArgumentError(f"{name} must be {rule}, got {value}")


def _count(name: str, value: Any, most: float = math.inf) -> int:
    _require(hasattr(value, "__index__"), name, value, "an integer")
    _require(1 <= value <= most, name, value, "positive" if most == math.inf else f"from 1 to {most}")
    return operator.index(value)


class _HitCounts(torch.autograd.Function):
    """Ties the counts to the inputs, so that a loss on them fails loudly."""

    @staticmethod
    def forward(counts: Tensor, *inputs: Tensor | None) -> Tensor:
        return counts.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise ArgumentError("hit counts (mode=1) have no gradient; render with mode=0")


class Renderer(torch.nn.Module):
    """Renders translucent spheres into an image of `height` x `width` x `n_channels`, with true gradients.

    `max_num_balls` is only a limit that is checked: memory follows the scene. `background_normalized_depth`
    places the background, from 0 at `max_depth` to 1 at `min_depth`. `n_track` is the number of hits that the
    forward info lists for a pixel; images and gradients use them all.
    """

    device_tracker: Tensor

    def __init__(
        self,
        width: int,
        height: int,
        max_num_balls: int,
        orthogonal_projection: bool = False,
        right_handed_system: bool = False,
        background_normalized_depth: float = 1e-6,
        n_channels: int = 3,
        n_track: int = 5,
    ) -> None:
        super().__init__()
        self.width = _count("width", width, _MAX_SIDE)
        self.height = _count("height", height, _MAX_SIDE)
        self.max_num_balls = _count("max_num_balls", max_num_balls)
        self.orthogonal_projection = bool(orthogonal_projection)
        self.right_handed_system = bool(right_handed_system)
        self.background_normalized_depth = depth = float(background_normalized_depth)
        _require(0 < depth < 1, "background_normalized_depth", depth, "strictly between 0 and 1")
        self.n_channels = _count("n_channels", n_channels, _MAX_CHANNELS)
        self.n_track = _count("n_track", n_track, 128)
        self._warned: set[str] = set()
        # Unused, since devices follow the inputs, but PyTorch3D's checkpoints hold it.
        self.register_buffer("device_tracker", torch.ones(1))

    def forward(
        self,
        vert_pos: Tensor,
        vert_col: Tensor,
        vert_rad: Tensor,
        cam_params: Tensor,
        gamma: float,
        max_depth: float,
        min_depth: float = 0.0,
        bg_col: Tensor | None = None,
        opacity: Tensor | None = None,
        percent_allowed_difference: float = 0.01,
        max_n_hits: int = 4294967295,
        mode: int = 0,
        return_forward_info: bool = False,
        first_R_then_T: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor | None]:
        """Render `vert_pos` `(P, 3)`, `vert_col` `(P, C)`, `vert_rad` and `opacity` `(P,)` to `(H, W, C)`.

        `cam_params` holds a position, an axis-angle or 6D rotation, the focal length, the sensor width and,
        optionally, the principal point's offsets in pixels. All five may have a leading batch axis.

        `gamma` runs from 1e-5 (opaque) to 1 (translucent). Spheres whose nearest point lies outside
        `min_depth` (0 means the focal length) and `max_depth` are left out. A pixel takes spheres nearest
        first. It stops after `max_n_hits`, or when the next one's share could not reach
        `percent_allowed_difference`, a fraction. `mode=1` gives hit counts, `(H, W, 1)`. With
        `return_forward_info` the result is `(image, info)`.
        """
        tensors = {"vert_pos": vert_pos, "vert_col": vert_col, "vert_rad": vert_rad, "cam_params": cam_params}
        for name, tensor in (tensors | {"opacity": opacity, "bg_col": bg_col}).items():
            if not isinstance(tensor, Tensor) and (tensor is not None or name in tensors):
                raise ArgumentError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if vert_col.dim() > 0 and vert_col.shape[-1] != self.n_channels:
            raise ArgumentError(
                f"vert_col has shape {list(vert_col.shape)}, but n_channels is {self.n_channels}"
            )
        if vert_pos.dim() > 1 and vert_pos.shape[-2] > self.max_num_balls:
            raise ArgumentError(
                f"there are {vert_pos.shape[-2]} spheres, but max_num_balls is {self.max_num_balls}"
            )
        allowed = percent_allowed_difference
        _require(1e-5 <= gamma <= 1, "gamma", gamma, "from 1e-5 to 1")
        _require(min_depth >= 0, "min_depth", min_depth, "0 or above the focal length")
        _require(
            min_depth + 1e-6 < max_depth < 1e30, "max_depth", max_depth, "above min_depth and below 1e30"
        )
        _require(0 <= allowed < 1, "percent_allowed_difference", allowed, "at least 0 and below 1")
        _require(max_n_hits >= 1, "max_n_hits", max_n_hits, "positive")
        _require(mode in (0, 1), "mode", mode, "0 (image) or 1 (hit counts)")

        settings = Settings(
            width=self.width,
            height=self.height,
            orthographic=self.orthogonal_projection,
            right_handed=self.right_handed_system,
            rotate_first=bool(first_R_then_T),
            gamma=float(gamma),
            min_depth=float(min_depth),
            max_depth=float(max_depth),
            background_depth=self.background_normalized_depth,
            allowed_difference=0.0 if mode else float(allowed),
            max_hits=int(min(max_n_hits, _MAX_HITS)),
            tracked=self.n_track if return_forward_info and not mode else 0,
            count_hits=bool(mode),
        )
        inputs = (vert_pos, vert_col, vert_rad, opacity, cam_params, bg_col)
        eager_training = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if mode:
            with torch.no_grad():
                counts: Tensor = _render(*inputs, settings)[0]
            if eager_training:
                counts = _HitCounts.apply(counts, *inputs)  # type: ignore[no-untyped-call]
            return (counts, None) if return_forward_info else counts

        image, info = _render(*inputs, settings)
        if eager_training:
            if cam_params.requires_grad and cam_params.shape[-1] <= 10:
                self._warn_once(
                    "an axis-angle rotation is being optimised; the 6D form converges more reliably"
                )
            if gamma < 1e-3 and (
                vert_pos.requires_grad or vert_rad.requires_grad or cam_params.requires_grad
            ):
                self._warn_once("with gamma below 1e-3, geometry gets a gradient at few pixels; start higher")
        return (image, info.view(torch.float32)) if return_forward_info else image

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    @staticmethod
    def sphere_ids_from_result_info_nograd(result_info: Tensor) -> Tensor:
        """Each pixel's nearest spheres, int32 `(B, H, W, n_track)`, with -1 for none. Unbatched, `B` is 1."""
        ids = result_info.detach().view(torch.int32)[..., 3::2]
        return (ids if ids.dim() == 4 else ids[None]).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def depth_map_from_result_info_nograd(result_info: Tensor) -> Tensor:
        """The depth of each pixel's nearest hit, `([B,] H, W)`, with -1 for none."""
        return result_info.detach()[..., 4]

    def extra_repr(self) -> str:
        return f"width={self.width}, height={self.height}, max_num_balls={self.max_num_balls}"
