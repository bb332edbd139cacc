"""Compiles each ecore/**/*.pyx into an extension. All other metadata is in pyproject.toml."""

import os
import platform
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = Path("ecore")

# No contraction into fused multiply-adds: results must have the same bits on every CPU.
FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"]
if sanitizers := os.environ.get("ECORE_SANITIZE"):
    FLAGS += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-O1", "-g1"]
    FLAGS += ["-fno-wrapv", "-UNDEBUG", "-D_GLIBCXX_ASSERTIONS", "-DECORE_FAIL_ALLOCATIONS"]
else:
    FLAGS += ["-O3", "-g0", "-DNDEBUG"]

LIBRARIES = []
if sysconfig.get_platform().startswith("macosx"):
    # Some Pythons build for versions of macOS whose libraries lack parts of C++17.
    target = str(sysconfig.get_config_var("MACOSX_DEPLOYMENT_TARGET") or 0)
    if int(target.partition(".")[0]) < 11:
        os.environ.setdefault("MACOSX_DEPLOYMENT_TARGET", "11.0")
elif platform.libc_ver()[0] == "glibc":
    # At exit, glibc unwinds daemon threads with this library. It must come before the unwinder
    # that libc++ brings, or the two would crash on each other's data.
    LIBRARIES += ["gcc_s"]


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        depends=sorted(map(str, PACKAGE.rglob("*.hpp"))),
        include_dirs=[str(PACKAGE / "_native"), str(PACKAGE / "_core"), numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        libraries=LIBRARIES,
        extra_compile_args=FLAGS,
        extra_link_args=FLAGS,
        language="c++",
    )


class TranslateAndBuild(build_ext):
    """Runs Cython only for a build, so that an sdist or the metadata need not wait for it."""

    def build_extensions(self) -> None:
        translated = cythonize(
            self.extensions,
            build_dir="build/cython",
            compiler_directives={"language_level": 3, "auto_pickle": False, "cdivision": True},
        )
        sources = {one.name: one.sources for one in translated}
        for one in self.extensions:
            one.sources = sources[one.name]
        super().build_extensions()


setup(
    ext_modules=[extension(source) for source in sorted(PACKAGE.rglob("*.pyx"))],
    cmdclass={"build_ext": TranslateAndBuild},
    options={"build_ext": {"parallel": os.cpu_count()}},
)
