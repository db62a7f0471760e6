"""Decides which nvcc a build uses, and proves that it works before anything is built."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

# The components of nvcc must share a minor version, which only this meta-package ensures. The
# newest accepts the most host compilers, and its machine code runs on any driver for CUDA 13.
REQUIREMENT = "cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]==13.5.*"
USUAL_TOOLKIT = "/usr/local/cuda"
REMEDIES = """Install again with one of these in the environment:
  CUDAHOSTCXX=/path/to/g++  a C++ compiler that this nvcc supports
  CUDACXX=/path/to/nvcc     another nvcc
  PCAUG_CUDA=FETCH          nvcc from PyPI in place of this machine's
  PCAUG_CUDA=OFF            no CUDA kernels; the package still works, on GPUs too"""

Settings = Mapping[str, str | list[str]]


def get_mode(settings: Settings) -> str:
    """ON prefers the machine's nvcc to a download, FETCH always downloads, and OFF uses none."""
    value = _get_setting(settings, "PCAUG_CUDA", "PCAUG_CUDA") or "ON"
    if value.upper() in ("OFF", "0", "FALSE", "NO", "N"):
        return "OFF"
    if value.upper() in ("ON", "1", "TRUE", "YES", "Y"):
        return "ON"
    if value.upper() == "FETCH":
        return "FETCH"
    raise SystemExit(f"PCAUG_CUDA must be ON, OFF or FETCH, not {value!r}.")


def get_requirements(settings: Settings) -> list[str]:
    """Return the packages that the installer must download for the CUDA kernels."""
    is_published = (
        sys.platform == "linux"
        and platform.machine() in ("x86_64", "aarch64")
        and platform.libc_ver()[0] == "glibc"
    )
    is_needed = get_mode(settings) != "OFF" and not _find_system_nvcc(settings)
    return [REQUIREMENT] if is_published and is_needed else []


def build_environment(settings: Settings) -> dict[str, str]:
    """Return the variables that give CMake a working nvcc; empty if the build is to have none."""
    if get_mode(settings) == "OFF":
        return {}
    if nvcc := _find_system_nvcc(settings):
        return {"CUDACXX": nvcc, "CUDAHOSTCXX": _find_host_compiler(nvcc, settings)}
    if fetched := _find_fetched_nvcc():
        # Older packages hold their runtime in lib, but look for it in lib64.
        libraries = filter(None, [str(fetched.parents[1] / "lib"), os.getenv("LIBRARY_PATH")])
        return {
            "CUDACXX": str(fetched),
            "CUDAHOSTCXX": _find_host_compiler(str(fetched), settings),
            "LIBRARY_PATH": os.pathsep.join(libraries),
        }
    if get_mode(settings) == "FETCH":
        raise SystemExit(
            f"PCAUG_CUDA=FETCH, but {REQUIREMENT} is not installed. It is fetched only on Linux, "
            "and only in an isolated build."
        )
    print("No nvcc was found or fetched, so the CUDA kernels are left out.", file=sys.stderr)
    return {}


def _get_setting(settings: Settings, define: str, variable: str) -> str:
    """Return the value of `-Ccmake.define.<define>`, or else of the environment's `variable`."""
    value = settings.get(f"cmake.define.{define}", os.getenv(variable, ""))
    return value if isinstance(value, str) else value[-1]


def _find_system_nvcc(settings: Settings) -> str | None:
    if get_mode(settings) == "FETCH":
        return None
    roots = filter(None, [os.getenv("CUDA_HOME"), os.getenv("CUDA_PATH"), USUAL_TOOLKIT])
    directories = [*os.get_exec_path(), *(os.path.join(root, "bin") for root in roots)]
    configured = _get_setting(settings, "CMAKE_CUDA_COMPILER", "CUDACXX")
    return configured or shutil.which("nvcc", path=os.pathsep.join(directories))


def _find_fetched_nvcc() -> Path | None:
    try:
        files = metadata.files("nvidia-cuda-nvcc") or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()) for file in files if file.name == "nvcc"), None)


def _list_host_compilers(settings: Settings) -> list[str]:
    """Return the host compilers to try, in order. The empty name leaves the choice to nvcc."""
    if configured := _get_setting(settings, "CMAKE_CUDA_HOST_COMPILER", "CUDAHOSTCXX"):
        return [configured]
    # When the default GCC is too new for nvcc, an older one is often installed beside it.
    names = {
        file.name for directory in os.get_exec_path() for file in Path(directory).glob("g++-*")
    }
    versions = [int(name[4:]) for name in names if re.fullmatch(r"g\+\+-\d+", name)]
    others = [shutil.which(f"g++-{version}") for version in sorted(versions, reverse=True)]
    return [*filter(None, [shutil.which(os.getenv("CXX", ""))]), "", *filter(None, others)]


def _find_host_compiler(nvcc: str, settings: Settings) -> str:
    errors = []
    for host in _list_host_compilers(settings):
        flags = shlex.split(_get_setting(settings, "CMAKE_CUDA_FLAGS", "CUDAFLAGS"))
        if not (error := _get_compile_error(nvcc, [*flags, "-ccbin", host] if host else flags)):
            return host
        errors.append(error)
    raise SystemExit(f"{nvcc} cannot compile a small CUDA program:\n\n{errors[0]}\n\n{REMEDIES}")


def _get_compile_error(nvcc: str, flags: list[str]) -> str:
    """Compile a kernel that includes the standard library; return the error output, or ""."""
    # As in CMake, CUDACXX may hold flags after the program.
    command = [nvcc] if os.path.exists(nvcc) else shlex.split(nvcc)
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "trial.cu")
        source.write_text("#include <cmath>\n#include <functional>\n__global__ void trial() {}\n")
        try:
            run = subprocess.run(
                [*command, *flags, "-std=c++17", "-c", source, "-o", source.with_suffix(".o")],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        except OSError as error:
            return str(error)
    return (run.stdout.strip() or f"exit status {run.returncode}") if run.returncode else ""
