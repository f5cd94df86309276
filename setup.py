"""The C recorder. It is optional: without a compiler, its Python twin takes over."""

from glob import glob

import numpy
from setuptools import Extension, setup

recorder = Extension(
    "memexplorer.core._recorder",
    ["memexplorer/core/_recorder.c"],
    depends=glob("memexplorer/core/*.h"),
    include_dirs=[numpy.get_include()],
    optional=True,
)
setup(ext_modules=[recorder])
