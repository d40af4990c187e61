import pkg_resources
import psutil
import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

assert pkg_resources.parse_version(torch.__version__) > pkg_resources.parse_version("1.13")
assert psutil.cpu_count()


def read_version():
    with open("legacy/__init__.py") as file:
        exec(file.read())
    return locals()["__version__"]


setup(
    name="Legacy.Ops",
    version=read_version(),
    packages=["legacy"],
    install_requires=["torch==1.13.1"],
    ext_modules=[CppExtension("legacy._ext", ["ext.cpp"], extra_compile_args=["-std=c++14"])],
    cmdclass={"build_ext": BuildExtension},
)
