import signal
import subprocess
import sys
import threading

import pytest
import torch

from lightning_pcaug.ops import build_report, emd, match, native
from tests.clouds import make_random_pair


@pytest.mark.parametrize("squared", [False, True])
def test_gradients_reach_both_clouds(device, squared):
    a, b = (x.to(device).requires_grad_() for x in make_random_pair(2, 7, dtype=torch.float64))
    assert torch.autograd.gradcheck(lambda a, b: emd(a, b, 1e-4, squared), (a, b))
    assert torch.autograd.gradgradcheck(lambda a, b: emd(a, b, 1e-4, squared), (a, b))


def test_coincident_points_have_zero_gradient(device):
    a = torch.randn(2, 30, 3, device=device, requires_grad=True)
    distance = emd(a, a.detach().flip(1))
    distance.sum().backward()
    assert distance.tolist() == [0, 0]
    assert torch.equal(a.grad, torch.zeros_like(a))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_solved_in_float32(device, dtype):
    a, b = (x.to(device, dtype).requires_grad_() for x in make_random_pair(2, 50))
    torch.testing.assert_close(match(a, b), match(a.float(), b.float()), rtol=0, atol=0)
    emd(a, b).sum().backward()
    assert a.grad.dtype == b.grad.dtype == dtype


def test_strides_extra_channels_and_autocast_change_nothing(device):
    a, b = (x.to(device) for x in make_random_pair(2, 50))
    strided = a.transpose(1, 2).contiguous().transpose(1, 2)
    with torch.autocast(device.type, torch.bfloat16):
        result = match(strided, torch.cat([b, a], -1))
    torch.testing.assert_close(result, match(a, b), rtol=0, atol=0)


def test_mixed_precisions_use_the_wider():
    a, b = make_random_pair(1, 9)
    assert emd(a, b.double()).dtype == torch.float64


def test_empty_and_large_batches(device):
    a, b = (x.to(device) for x in make_random_pair(700, 4))
    assert match(a[:0], b[:0]).index.shape == (0, 4)
    assert (match(a, b).index.sum(1) == 6).all()


@pytest.mark.parametrize(
    ("shape_a", "shape_b", "message"),
    [
        ((2, 10, 3), (2, 12, 3), r"\[2, 10, 3\] and \[2, 12, 3\]: subsample"),
        ((2, 10, 3), (1, 10, 3), "same batch size"),
        ((2, 3, 100), (2, 3, 100), "transpose"),
        ((10, 3), (10, 3), "batch axis"),
        ((2, 10, 2), (2, 10, 2), "three channels"),
        ((2, 0, 3), (2, 0, 3), "at least one point"),
        ((1, 65537, 3), (1, 65537, 3), "at most 65536 points"),
    ],
)
def test_wrong_shapes(shape_a, shape_b, message):
    with pytest.raises(ValueError, match=message):
        match(torch.zeros(shape_a), torch.zeros(shape_b))


@pytest.mark.parametrize("tolerance", [0, 9e-5, -1, float("nan")])
def test_wrong_tolerances(tolerance):
    with pytest.raises(ValueError, match="tolerance must be at least"):
        match(*make_random_pair(1, 5), tolerance=tolerance)


@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
def test_non_finite_input_is_located(bad):
    a, b = make_random_pair(3, 10)
    b[2, 7, 1] = float(bad)
    with pytest.raises(ValueError, match=rf"finite, but b\[2, 7, 1\] is {bad}"):
        match(a, b)


@pytest.mark.parametrize("crossed", [False, True])
def test_registered_as_a_torch_operator(device, crossed):
    a, b = (x.to(device).requires_grad_() for x in make_random_pair(2, 20))
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    arguments = (a, b, 0.01, False, crossed)
    torch.library.opcheck(torch.ops.lightning_pcaug.match, arguments, test_utils=checks)
    compiled = torch.compile(emd, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(a, b), emd(a, b))


def test_the_gil_is_released():
    a, b = make_random_pair(2, 6000)
    worker = threading.Thread(target=match, args=(a, b))
    worker.start()
    turns_during_the_call = 0
    while worker.is_alive():
        worker.join(0.001)
        frame = sys._current_frames().get(worker.ident)
        turns_during_the_call += frame is not None and frame.f_code.co_name == "launch"
    assert turns_during_the_call > 3


@pytest.mark.parametrize(("pairs", "threads"), [(64, 1), (64, 3), (1, 3)])
def test_ctrl_c_ends_a_long_call(pairs, threads):
    script = (
        "import os, signal, threading, torch; from lightning_pcaug.ops import match;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"torch.set_num_threads({threads}); a, b = torch.randn(2, {pairs}, 65536, 3);"
        "a[:, 4096:] = 0;"  # mostly one point, which is the slowest input
        "threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start(); match(a, b, 1e-4)"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert run.returncode == -signal.SIGINT
    assert b"KeyboardInterrupt" in run.stderr


def test_a_device_without_a_kernel_warns_once(recwarn):
    native.select_kernel_device.cache_clear()
    assert {native.select_kernel_device(torch.device("mps")).type for _ in range(2)} == {"cpu"}
    assert ["on the CPU" in str(warning.message) for warning in recwarn] == [True]


@pytest.fixture
def _built_without_nvcc(monkeypatch):
    monkeypatch.setattr(native.extension, "CUDA_BUILD", "")
    monkeypatch.setattr(native, "get_unsupported_reason", native.get_unsupported_reason.__wrapped__)
    native.select_kernel_device.cache_clear()
    yield
    native.select_kernel_device.cache_clear()


@pytest.mark.cuda
@pytest.mark.usefixtures("_built_without_nvcc")
def test_the_cpu_solver_serves_gpu_tensors_without_the_kernel():
    a, b = make_random_pair(2, 30)
    with pytest.warns(UserWarning, match="nvcc"):
        result = match(a.cuda(), b.cuda())
    assert result.index.is_cuda
    assert torch.equal(result.index.cpu(), match(a, b).index)


@pytest.mark.cuda
def test_the_gpu_is_served_by_the_kernel():
    assert build_report()["cuda:0"].startswith("CUDA kernel")


@pytest.mark.cuda
@pytest.mark.parametrize("points", [300, 6000])
def test_capture_in_a_cuda_graph(points):
    """Capture fails on any host synchronisation, and records only the current stream."""
    a, b = (x.cuda() for x in make_random_pair(4, points))
    match(a, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = match(a, b)
    a.mul_(2).add_(1)
    graph.replay()
    torch.testing.assert_close(result, match(a, b), rtol=0, atol=0)
