"""Compiles each ecore/**/*.pyx into an extension. All other metadata is in pyproject.toml."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

PACKAGE = Path("ecore")

# No contraction into fused multiply-adds: results must have the same bits on every CPU.
FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
if sanitizers := os.environ.get("ECORE_SANITIZE"):
    FLAGS += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-O1", "-g1"]
    FLAGS += ["-fno-wrapv", "-UNDEBUG", "-D_GLIBCXX_ASSERTIONS", "-DECORE_FAIL_ALLOCATIONS"]
else:
    FLAGS += ["-O3", "-g0", "-DNDEBUG"]


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        depends=sorted(map(str, PACKAGE.rglob("*.hpp"))),
        include_dirs=[str(PACKAGE / "_native"), str(PACKAGE / "_core"), numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=FLAGS,
        extra_link_args=FLAGS,
        language="c++",
    )


setup(
    ext_modules=cythonize(
        [extension(source) for source in sorted(PACKAGE.rglob("*.pyx"))],
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "auto_pickle": False, "cdivision": True},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
