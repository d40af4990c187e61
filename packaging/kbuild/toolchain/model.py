"""All that differs between cpu, CUDA and ROCm builds."""

import msgspec

from kbuild.target import Accel


class HostCompiler(msgspec.Struct, frozen=True, kw_only=True):
    cc: str
    cxx: str
    # "gcc" or "clang".
    family: str
    version: str
    # "system", "conda", or "user" when CC or CXX named it; then no other compiler may stand in for it.
    source: str
    # What followed the program in the user's CXX.
    flags: list[str] = []
    # Must come first on every link, to keep the result within manylinux_2_28.
    link_flags: list[str] = []
    sysroot: str = ""
    pins: list[str] = []


class GpuToolkit(msgspec.Struct, frozen=True, kw_only=True):
    # The version is the toolkit's own.
    accel: Accel
    home: str
    # nvcc, or for ROCm hipcc or clang++.
    compiler: str
    # "system", "conda" or "pip".
    source: str
    # Searched after the project's folders, by the host compiler too.
    include_dirs: list[str] = []
    library_dirs: list[str] = []
    pins: list[str] = []


class Toolchain(msgspec.Struct, frozen=True, kw_only=True):
    host: HostCompiler
    gpu: GpuToolkit | None = None
    # nvcc's host compiler, which it may accept where it refuses `host`.
    gpu_host: HostCompiler | None = None
    # In torch's spelling: "8.0", "9.0+PTX", "gfx942".
    archs: list[str] = []

    def summary(self) -> dict[str, str]:
        """For the manifest and for people."""
        summary = {"compiler": f"{self.host.family} {self.host.version} ({self.host.source})"}
        if self.gpu:
            name = "CUDA" if self.gpu.accel.kind == "cuda" else "ROCm"
            summary["toolkit"] = f"{name} {self.gpu.accel.version} ({self.gpu.source})"
            summary["archs"] = ";".join(self.archs)
        if self.gpu_host and self.gpu_host != self.host:
            summary["nvcc-host"] = f"{self.gpu_host.family} {self.gpu_host.version} ({self.gpu_host.source})"
        return summary

    def pins(self) -> list[str]:
        return sorted({pin for part in (self.host, self.gpu, self.gpu_host) if part for pin in part.pins})
