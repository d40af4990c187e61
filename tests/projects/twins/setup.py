import os
import shutil

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

extensions = [CppExtension("twins._ops_cpu", ["csrc/ops.cpp"])]
if os.getenv("FORCE_CUDA", "0") == "1" or shutil.which("nvcc"):
    sources = ["csrc/ops.cpp", "csrc/kernel.cu"]
    extensions.append(CUDAExtension("twins._ops_cuda", sources, define_macros=[("WITH_CUDA", None)]))

setup(
    name="twins",
    version="2.0",
    packages=["twins"],
    ext_modules=extensions,
    cmdclass={"build_ext": BuildExtension.with_options(no_python_abi_suffix=True, use_ninja=False)},
)
