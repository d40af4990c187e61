import os
import shutil

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

FORCE_BUILD = os.getenv("GPU_ONLY_FORCE_BUILD", "FALSE") == "TRUE"


class CachedBuild(BuildExtension):
    def build_extension(self, extension):
        if FORCE_BUILD:
            return super().build_extension(extension)
        # Stands for a download.
        path = self.get_ext_fullpath(extension.name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return shutil.copy(torch._C.__file__, path)


flags = {
    "cxx": [],
    "nvcc": ["-gencode", "arch=compute_80,code=sm_80", "-gencode", "arch=compute_90,code=sm_90"],
}
setup(
    name="gpu-only",
    version="0.3",
    ext_modules=[CUDAExtension("gpu_only_cuda", ["module.cu"], extra_compile_args=flags)],
    cmdclass={"build_ext": CachedBuild},
)
