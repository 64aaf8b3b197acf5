"""The runtime on each GPU that is present."""

import subprocess
import sys

import numpy as np
import pytest

import fusion_mlir as fm
from fusion_mlir.errors import DeviceError, DTypeError
from fusion_mlir.runtime import devices, vulkan
from tests.codegen.graphs import device_or_skip

pytestmark = pytest.mark.thorough
on_each = pytest.mark.parametrize("name", ["vulkan", "cuda"])


@on_each
def test_tensors_move_between_any_two_devices(name):
    device_or_skip(name)
    x = np.arange(1000, dtype=np.float32)
    doubled = fm.asarray(x, device=name) * 2
    for other in fm.devices():
        moved = doubled.to(other)
        assert moved.device == other
        np.testing.assert_array_equal(moved.to(name).numpy(), x * 2)


@on_each
def test_warm_calls_allocate_nothing_and_run_in_order(name, monkeypatch):
    device = device_or_skip(name)
    step = fm.jit(lambda x: x + (x - x.max()).max() + 1)
    x = fm.zeros(50_000, "float32", device=name)
    for _ in range(4):
        x = step(x)
    monkeypatch.setattr(device.pool, "grow", None)
    for _ in range(200):
        x = step(x)
    np.testing.assert_array_equal(x.numpy(), 204)


@on_each
def test_a_long_burst_of_small_calls_stays_in_order(name):
    device_or_skip(name)
    step, x, wanted = fm.jit(lambda x: x * 3 + 1), fm.zeros(1024, "uint32", device=name), 0
    for number in range(5000):
        x, wanted = step(x), (wanted * 3 + 1) % 2**32
        if number % 999 == 0:
            np.testing.assert_array_equal(x.numpy(), wanted)
    np.testing.assert_array_equal(x.numpy(), wanted)


def test_all_work_on_cuda_waits_for_the_work_before(monkeypatch):
    """Without that it is reordered too rarely for a test to see."""
    device, waits = device_or_skip("cuda"), []
    next_fences = device._next_fences

    def watched(submits_once):
        fences = next_fences(submits_once)
        waits.append(fences[0].timepoint_count)
        return fences

    monkeypatch.setattr(device, "_next_fences", watched)
    assert (fm.asarray(np.ones(5), device="cuda") + 1).numpy().sum() == 10
    assert waits == [1, 1, 1]


@on_each
def test_exhausted_memory_leaves_the_device_usable(name):
    device_or_skip(name)
    with pytest.raises(DeviceError, match="bytes"):
        fm.sync(fm.ones((1 << 20, 1 << 19), "float32", device=name))
    assert float(fm.ones(5, "float32", device=name).sum()) == 5


@on_each
def test_a_process_with_work_in_flight_exits_cleanly(name):
    device_or_skip(name)
    program = (
        "import fusion_mlir as fm\n"
        f"x, step = fm.ones(1 << 20, 'float32', device={name!r}), fm.jit(lambda x: x * 2)\n"
        "kept = [step(x) for _ in range(50)]\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.fixture
def modest_vulkan(monkeypatch):
    """The real device, believed to have the features of a phone's."""
    name = device_or_skip("vulkan").description
    modest = vulkan.Features(frozenset({"float64", "int8"}), max_bindings=8, max_bytes=1 << 20)
    monkeypatch.setattr(vulkan, "features_by_name", lambda: {name: modest})
    monkeypatch.setattr(devices, "_opened", {})
    return devices.get_device("vulkan")


def test_vulkan_reports_its_features():
    device = device_or_skip("vulkan")
    assert any(device.features is each for each in vulkan.features_by_name().values())
    assert device.features.max_bytes >= 1 << 27 and device.features.max_bindings >= 4
    if "llvmpipe" in device.description:
        assert device.features.subgroup_size in (4, 8, 16)
        assert device.features == vulkan.Features(subgroup_size=device.target.subgroup_size)


def test_code_keeps_within_what_a_vulkan_device_can_do(modest_vulkan):
    x = np.arange(1, 9, dtype=np.float32)
    for dtype in ("float64", "int8"):
        with pytest.raises(DeviceError, match=f"lacks {dtype}"):
            fm.jit(lambda x: x + 1, device="vulkan")(x.astype(dtype))
    with pytest.raises(DeviceError, match="its limit is 1,048,576"):
        fm.sync(fm.ones(1 << 19, "float32", device="vulkan"))
    assert modest_vulkan.target.max_bindings == 8
    root_of_mean = fm.jit(lambda arrays: np.sqrt(sum(arrays) / 20), device="vulkan")
    np.testing.assert_allclose(root_of_mean([x.copy() for _ in range(20)]), np.sqrt(x), rtol=1e-6)


@pytest.fixture
def torch():
    device_or_skip("cuda")
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "uint8", "bool"])
def test_dlpack_shares_memory_with_pytorch(torch, dtype):
    theirs = (torch.arange(60, device="cuda").reshape(6, 10) % 3).to(getattr(torch, dtype))
    ours = fm.from_dlpack(theirs)
    assert (ours.device, ours.shape, ours.dtype.name) == ("cuda", (6, 10), dtype)
    assert torch.from_dlpack(ours).data_ptr() == theirs.data_ptr()
    assert torch.equal(torch.from_dlpack(ours.T), theirs.T)


def test_memory_that_pytorch_holds_is_not_reused(torch):
    x = fm.from_dlpack(torch.ones(100_001, device="cuda")[1:])
    held = torch.from_dlpack(x + 1)
    for number in range(5):
        fm.sync(x + number + 5)
    assert bool((held == 2).all())
    with pytest.raises(DTypeError, match="cannot share"):
        fm.from_dlpack(torch.ones(4, 5, device="cuda").T)


@on_each
def test_checks_that_have_passed_do_not_pile_up_on_a_written_tensor(name):
    def step(cache, table, token):
        cache[:1] = row = table[token]
        return row * 2

    device_or_skip(name)
    arrays = np.zeros((99, 4), np.float32), np.eye(4, dtype=np.float32), np.array([2])
    compiled = fm.compile(fm.record(step, *arrays), name)
    cache, table, token = (fm.asarray(x, device=name) for x in arrays)
    for _ in range(5):
        fm.sync(compiled(cache, table, token))
    assert len(cache._cell.value.data.pending) <= 1
    compiled(cache, table, fm.asarray(np.array([4]), device=name))
    with pytest.raises(IndexError):
        cache.numpy()
    np.testing.assert_array_equal(cache.numpy()[0], [0, 0, 1, 0])
