from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    name="plain",
    version="1.0",
    license="MIT",
    packages=["plain"],
    ext_modules=[CppExtension("plain._C", ["csrc/module.cpp"])],
    cmdclass={"build_ext": BuildExtension},
)
