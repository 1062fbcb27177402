"""Builds the cpu backend. If that fails, as without a C++ compiler, the package installs without it."""

import importlib.util
from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("pallas_kernels/native")
JAXLIB = importlib.util.find_spec("jaxlib")
HEADERS = [f"-isystem{folder}/include" for folder in (JAXLIB and JAXLIB.submodule_search_locations) or ()]

library = Extension(
    "pallas_kernels.native._library",
    sources=sorted(map(str, FOLDER.glob("*.cc"))),
    depends=sorted(map(str, FOLDER.glob("*.h"))),
    extra_compile_args=[*(FOLDER / "compile_flags.txt").read_text().split(), *HEADERS],
    language="c++",
    optional=True,
    # It is loaded by ctypes and never calls Python, so one wheel serves every version.
    py_limited_api=True,
)
setup(ext_modules=[library], options={"bdist_wheel": {"py_limited_api": "cp311"}})
