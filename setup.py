"""Builds the cpu backend. If that fails, as without a C++ compiler, the package installs without it."""

import importlib.util
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("pallas_kernels/native")
JAXLIB = importlib.util.find_spec("jaxlib")
HEADERS = [f"-isystem{folder}/include" for folder in (JAXLIB and JAXLIB.submodule_search_locations) or ()]
# Older systems lack aligned allocation.
SYSTEM = ["-mmacosx-version-min=11.0"] if sys.platform == "darwin" else []
# The library is loaded by ctypes and never calls Python, so one wheel serves every version that has a stable ABI.
STABLE = not sysconfig.get_config_var("Py_GIL_DISABLED")

library = Extension(
    "pallas_kernels.native._library",
    sources=sorted(map(str, FOLDER.glob("*.cc"))),
    depends=sorted(map(str, FOLDER.glob("*.h"))),
    extra_compile_args=[*(FOLDER / "compile_flags.txt").read_text().split(), *HEADERS, *SYSTEM],
    language="c++",
    optional=True,
    py_limited_api=STABLE,
)
setup(ext_modules=[library], options={"bdist_wheel": {"py_limited_api": STABLE and "cp311"}})
