"""The CUDA kernels' own source, compiled for the CPU: see cuda_shim.h."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from lightning_pcaug import models
from lightning_pcaug.ops import (
    Matching,
    devices,
    edges,
    native,
    neighbours,
    norms,
    pooled,
    sampling,
)

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
COMPILER = os.environ.get("CXX", "c++")


def compile_source(source, output, *flags):
    command = [COMPILER, "-std=c++20", "-pthread", "-Wno-unknown-pragmas"]
    command += ["-fno-strict-aliasing", f"-I{HERE}", f"-I{ROOT / 'csrc'}"]
    command += [*flags, HERE / source, "-o", output]
    subprocess.run(command, check=True)
    return output


@functools.cache
def load_library(source="matcher.cpp"):
    # Fortified longjmp refuses to jump between the fibers' stacks.
    flags = ["-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fvisibility-inlines-hidden"]
    # Test processes share the library, until a source file changes.
    files = [*HERE.rglob("*.[ch]*"), *(ROOT / "csrc").rglob("*.*")]
    contents = [file.read_bytes() for file in sorted(files) if file.suffix != ".pyc"]
    digest = hashlib.sha256(repr((COMPILER, flags, contents)).encode()).hexdigest()
    path = ROOT / "build/shim" / digest[:16] / f"{source}.so"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            compile_source(source, path.with_suffix(".partial"), *flags).rename(path)
    return ctypes.CDLL(path)


def get_pointers(*tensors):
    return [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]


def match_counted(
    a,
    b,
    tolerance=0.01,
    squared=False,
    crossed=False,
    threads=64,
    in_shared=True,
    multiscale=False,
    seed=0,
):
    """Return the matching, then all pairs' rounds, bids, path steps and distance evaluations."""
    a, b = a.contiguous(), b.contiguous()
    pairs, points = len(a) * len(b) if crossed else len(a), a.shape[1]
    index, work = torch.full((pairs, points), -1), torch.zeros(4, dtype=torch.int64)
    result = Matching(index, a.new_empty(pairs, points), a.new_empty(pairs))
    load_library().shim_match(
        *get_pointers(a, b, *result, work),
        *(len(a), len(b), crossed, points, a.dtype == torch.float64, squared),
        *(threads, in_shared, multiscale, seed),
        ctypes.c_double(tolerance),
    )
    return result, *work.tolist()


def match(*args, **kwargs):
    return match_counted(*args, **kwargs)[0]


class Argument(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("itemsize", ctypes.c_int64),
        ("ndim", ctypes.c_int64),
        ("shape", ctypes.c_int64 * 6),
        ("number", ctypes.c_double),
    )


def launch(name, *values):
    values = [torch.empty(0) if x is None else x for x in (*values, 0)]
    values = [x.contiguous() if torch.is_tensor(x) else x for x in values]
    arguments = [
        Argument(x.data_ptr(), x.element_size(), x.ndim, tuple(x.shape))
        if torch.is_tensor(x)
        else Argument(number=x)
        for x in values
    ]
    call = load_library("layers.cpp").shim_call
    call.restype = ctypes.c_char_p
    count = len(arguments)
    error = call(name.encode(), (Argument * count)(*arguments), ctypes.c_size_t(count))
    assert error is None, f"{name}: {error}"


class Names:
    """Stands in for the extension: a kernel is just its name."""

    norm_parts = native.extension.norm_parts

    def __getattr__(self, name):
        return name


def emulate_gpu(monkeypatch):
    """From now on the layers and their ops treat CPU tensors as a GPU's, through the shim."""
    monkeypatch.setattr(devices, "on_gpu", lambda _: True)
    for module in (edges, neighbours, norms, pooled, sampling):
        monkeypatch.setattr(module, "launch", launch)
        monkeypatch.setattr(module, "extension", Names())
    for module in (models.norms, models.pointwise):
        monkeypatch.setattr(module, "on_cpu_in_float32", lambda _: False)


def choose_device(name, monkeypatch):
    if name.startswith("shim"):
        ctypes.c_bool.in_dll(load_library("layers.cpp"), "fast_tf32").value = name != "shim"
        emulate_gpu(monkeypatch)
    return torch.device("cuda" if name == "cuda" else "cpu")


GPUS = ["shim", pytest.param("cuda", marks=pytest.mark.cuda)]
