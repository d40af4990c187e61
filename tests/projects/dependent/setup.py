from setuptools import Extension, setup

setup(
    name="dependent", version="0.1", packages=["dependent"], ext_modules=[Extension("dependent._c", ["c.c"])]
)
