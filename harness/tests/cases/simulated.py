"""What only a simulator can show. `simulated.py TYPE REPORT` runs each case in its own fork."""

import json
import multiprocessing
import os
import resource
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rankwise import _simulator
from rankwise._settings import UsageError

if __name__ == "__main__":
    assert "torch" not in sys.modules
    if sys.argv[1] == "xpu":  # cuda shows the other order
        import torch
    _simulator.install(sys.argv[1], 4, 64 << 20)

import torch

from rankwise._simulator.core import native

TYPE = torch.accelerator.current_accelerator().type
RUNTIME = torch.get_device_module(TYPE)
ON_DRIVER = Path(torch.__file__).with_name("lib").joinpath("libtorch_cuda.so").exists()
MASK = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}[TYPE]


def ones(index=0, size=4):
    return torch.ones(size, device=torch.device(TYPE, index))


def in_a_fork(function):
    """What `function` raised there, as text."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(120)  # a held stream can hang a case
            function()
            writer.send("")
        except BaseException:
            writer.send(traceback.format_exc())
        finally:
            os._exit(0)
    writer.close()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return f"exit code {code}" if code else reader.recv()


def cards():
    uuids = [RUNTIME.get_device_properties(i).uuid for i in range(RUNTIME.device_count())]
    return [int(str(uuid)[6:8], 16) for uuid in uuids]


def test_the_driver_starts_at_first_use_and_does_not_survive_a_fork():
    assert (RUNTIME.is_available(), RUNTIME.device_count()) == (True, 4)
    torch.manual_seed(3)
    assert not RUNTIME.is_initialized()
    ones()
    assert (RUNTIME.is_initialized(), RUNTIME.initial_seed()) == (True, 3)
    assert "Cannot re-initialize" in in_a_fork(ones)
    for use in (ones().neg, ones().cpu, torch.ones(1).pin_memory):
        assert "Cannot re-initialize" in in_a_fork(use)


def test_installing_again():
    _simulator.install(TYPE, 4, 64 << 20)
    for arguments, message in {
        (TYPE, 2): "already simulates 4",
        ("mps", 2): "Choose cuda or xpu",
        (TYPE, 0): "Choose 1 to 64",
        (TYPE, 1, -1): "Choose a positive size",
    }.items():
        with pytest.raises(UsageError, match=message):
            _simulator.install(*arguments)


def test_the_mask_counts_until_first_use():
    os.environ[MASK] = "3,1"
    assert cards() == {"cuda": [3, 1], "xpu": [1, 3]}[TYPE]
    os.environ[MASK] = "0"
    assert RUNTIME.device_count() == len(RUNTIME.default_generators) == 2
    with pytest.raises(RuntimeError, match=r"invalid device ordinal|out of range"):
        ones(2)


def test_odd_masks():
    counts = []
    for os.environ[MASK] in ("", "-1", "0,9,1", "1,1", " 2, 3", "x"):
        if hasattr(RUNTIME.device_count, "cache_clear"):  # as torch 2.10's has for xpu
            RUNTIME.device_count.cache_clear()
        counts.append(RUNTIME.device_count())
    assert counts == {"cuda": [0, 0, 1, 0, 2, 0], "xpu": [4, 0, 2, 1, 2, 0]}[TYPE]
    with pytest.raises(RuntimeError, match=r"No .* are available"):
        ones()


def test_each_thread_has_a_current_device():
    RUNTIME.set_device(2)
    with RUNTIME.device(3):
        assert torch.ones(1, device=TYPE).device.index == 3
    assert (ones(1) + 1).device.index == 1
    assert torch.ones(1).to(TYPE).device.index == RUNTIME.Stream().device_index == 2
    with ThreadPoolExecutor() as pool:
        assert pool.submit(RUNTIME.current_device).result() == 0


def test_two_devices_meet_only_in_copies():
    for mix in (torch.add, torch.dot, lambda a, b: a * b[0], lambda a, b: a[b.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            mix(ones(0), ones(1))
    cache = ones(1)
    cache[ones(0, 1).long()] = 5
    assert cache.tolist() == [1, 5, 1, 1]
    weight, threads = ones(0).requires_grad_(), []
    moved = weight.to(ones(1).device)
    moved.register_hook(lambda _: threads.append(threading.get_ident()))
    (moved * ones(1).copy_(ones(2) * 3)).sum().backward()
    assert (weight.grad.device.index, weight.grad.tolist()) == (0, [3] * 4)
    assert threads != [threading.get_ident()]
    assert ones(1).to_sparse().to(weight.device).values().device == weight.device


def test_each_device_has_a_generator():
    torch.manual_seed(1)
    first = ones(0).normal_()
    assert ones(1).normal_().tolist() == first.tolist() != ones(0).normal_().tolist()


def test_successive_draws_are_independent():
    torch.manual_seed(0)
    draws = torch.stack([ones().uniform_() for _ in range(2000)]).cpu()
    assert draws.mean().item() == pytest.approx(1 / 2, abs=0.02)
    assert draws.var().item() == pytest.approx(1 / 12, abs=0.005)
    neighbours = torch.cat([draws[1:], draws[:-1]], 1).T
    assert (neighbours.corrcoef() - torch.eye(8)).abs().max() < 0.1


def test_each_device_has_its_capacity():
    kept = ones(0, 10 << 20)
    assert [RUNTIME.memory_allocated(i) for i in range(2)] == [40 << 20, 0]
    for too_much in (kept.neg, kept.clone, lambda: kept.new_empty(0).resize_(10 << 20)):
        with pytest.raises(torch.OutOfMemoryError, match=r"total capacity of 64\.00 MiB"):
            too_much()
    assert kept.to(ones(1).device).sum().item() == 10 << 20
    assert RUNTIME.mem_get_info(0) == (24 << 20, 64 << 20)


def test_a_huge_result_is_refused_before_the_host_holds_it():
    row = ones(0, 1 << 15)
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 4\.00 GiB"):
        row[:, None] * row
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20  # KiB


def test_a_freed_storage_is_an_error_not_a_crash():
    tensor = ones()
    view = _simulator.host_view(tensor[1:])
    view += 1
    assert (view.is_cpu, tensor.tolist()) == (True, [1, 2, 2, 2])
    tensor.untyped_storage().resize_(0)
    assert view.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tensor + 1


def build_a_kernel():
    from torch.utils.cpp_extension import load_inline

    sources = {"cuda_sources" if TYPE == "cuda" else "sycl_sources": "void kernel() {}"}
    load_inline("kernel", "", build_directory=os.getcwd(), **sources)


def attend_causally_to_a_jagged_batch():
    rows = [ones(0, (count, 1, 8)) for count in (2, 3)]
    batch = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    torch.nn.functional.scaled_dot_product_attention(batch, batch, batch, is_causal=True)


def test_what_is_not_simulated_is_remembered():
    library = torch.library.Library("vendor", "DEF")
    library.define("fused(Tensor x) -> Tensor")
    library.impl("fused", torch.neg, "CPU")
    attempts = {
        "vendor::fused": lambda: torch.ops.vendor.fused(ones()),
        "aten::cudnn_grid_sampler": lambda: torch.cudnn_grid_sampler(ones(), ones()),
        "quantized": lambda: torch.quantize_per_tensor(ones(), 1, 0, torch.qint8),
        "on Half": lambda: torch.cdist(*ones().half().view(2, 1, 2), p=3),
        "custom kernels": build_a_kernel,
    }
    if TYPE == "cuda" or torch.__version__ >= "2.13":
        attempts["sensors"] = RUNTIME.temperature
    if "sensors" in attempts and not ON_DRIVER:
        attempts["graphs"] = getattr(RUNTIME, f"{TYPE.upper()}Graph")
        attempts["memorySnapshot"] = RUNTIME.memory._snapshot
    if TYPE == "cuda" and not ON_DRIVER:
        attempts["jagged"] = attend_causally_to_a_jagged_batch
    for what, attempt in attempts.items():
        with pytest.raises(RuntimeError, match=f"not simulated: .*{what}"):
            attempt()
        (gap,) = _simulator.take_gaps()
        assert what in gap
    library.impl("fused", torch.neg, TYPE.upper())
    assert (torch.ops.vendor.fused(ones()).tolist(), _simulator.take_gaps()) == ([-1] * 4, {})


def use_the_last_device():
    assert (ones(3) * 2).tolist() == [2] * 4


def test_a_spawned_child_has_the_devices():
    child = multiprocessing.get_context("spawn").Process(target=use_the_last_device)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_loader_pins_in_its_thread():
    ones()
    loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, pin_memory=True)
    assert [(each.is_pinned(), each.tolist()) for each in loader] == [
        (True, [0, 1]),
        (True, [2, 3]),
    ]


def test_the_profiler_runs():
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities if TYPE == "cuda" else None) as profile:
        ones().neg()
    (event,) = [each for each in profile.events() if each.name == "aten::neg"]
    assert event.device_time_total > 0 or TYPE == "xpu"


def test_data_parallel():
    if TYPE == "cuda":
        layer = torch.nn.Linear(2, 1).cuda()
        torch.nn.DataParallel(layer)(torch.ones(6, 2)).sum().backward()
        assert layer.weight.grad.tolist() == [[6, 6]]


def test_fused_adam_needs_its_steps_on_the_device():
    """A real device would be lost after this error, so suites/devices cannot state it."""
    weight = torch.nn.Parameter(ones())
    weight.grad = ones()
    optimizer = torch.optim.Adam([weight], lr=torch.tensor(0.1), fused=True)
    optimizer.step()
    optimizer.state[weight]["step"] = torch.tensor(1.0)
    with pytest.raises(RuntimeError, match="state_steps must be on the device"):
        optimizer.step()


def test_fused_adam_takes_its_state_in_bfloat16_from_torch_2_12():
    def step(dtype):
        weight = torch.nn.Parameter(ones())
        weight.grad = ones() * 0.3
        optimizer = torch.optim.AdamW([weight], lr=0.1, fused=True, amsgrad=True)
        names = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
        state = {name: ones().to(dtype) / 4 for name in names}
        optimizer.state[weight] = {"step": ones().sum(), **state}
        optimizer.step()
        return weight, state

    can = TYPE == "cuda" and torch.__version__ >= (2, 12)
    with pytest.raises(RuntimeError):
        step(torch.float16 if can else torch.bfloat16)
    if can:
        (weight, state), (expected, wide) = step(torch.bfloat16), step(torch.float32)
        assert weight.equal(expected) and (weight < 1).all() and (state["exp_avg"] > 0.25).all()
        assert all(state[name].equal(wide[name].bfloat16()) for name in state)


def findings(program):
    """The kinds reported while `program(main, side)` runs."""
    found = []
    RUNTIME.synchronize()
    _simulator.watch_streams(lambda kind, message: found.append(kind))
    program(RUNTIME.current_stream(), RUNTIME.Stream())
    RUNTIME.synchronize()
    return found


def test_each_way_to_order_two_streams():
    ways = {
        "none": lambda main, side, x: None,
        "backwards": lambda main, side, x: side.wait_stream(main),
        "wrong stream": lambda main, side, x: main.synchronize(),
        "wait_stream": lambda main, side, x: main.wait_stream(side),
        "event": lambda main, side, x: side.record_event().wait(),
        "event on the host": lambda main, side, x: side.record_event().synchronize(),
        "stream": lambda main, side, x: side.synchronize(),
        "device": lambda main, side, x: RUNTIME.synchronize(),
        "item": lambda main, side, x: on(side, x[0].item),
        "copy": lambda main, side, x: on(side, x.cpu),
        "repeat": lambda main, side, x: on(side, lambda: x.repeat_interleave(x.long())),
        "repeat to a size": lambda main, side, x: on(
            side, lambda: x.repeat_interleave(x.long(), output_size=4)
        ),
        "copy that does not block": lambda main, side, x: on(
            side, lambda: x.to("cpu", non_blocking=True)
        ),
    }

    def program(main, side):
        x = on(side, ones)
        way(main, side, x)
        x + 1

    racy = []
    for name, way in ways.items():  # noqa: B007
        if findings(program) == ["stream-race"]:
            racy.append(name)
    assert racy == [
        "none",
        "backwards",
        "wrong stream",
        "repeat to a size",
        "copy that does not block",
    ]


def on(stream, function):
    with RUNTIME.stream(stream):
        return function()


def test_only_conflicts_on_shared_bytes_race():
    def race(first, second):
        def program(main, side):
            x = ones().view(2, 2)
            side.wait_stream(main)
            on(side, lambda: first(x))
            second(x)
            main.wait_stream(side)

        return findings(program) == ["stream-race"]

    assert not race(torch.neg, torch.neg)
    assert not race(lambda x: x[0].zero_(), lambda x: x[1].zero_())
    assert not race(lambda x: x[:, 0].zero_(), lambda x: x[:, 1].zero_())
    assert race(torch.neg, torch.neg_)
    assert race(lambda x: x[:, 1].zero_(), torch.sum)
    second = ones(0, 1).long()
    first = second - 1
    assert not race(lambda x: x.index_fill_(0, first, 2), lambda x: x.index_fill_(0, second, 3))
    assert not race(lambda x: x[0].zero_(), lambda x: x[second])
    assert race(lambda x: x.index_fill_(0, first, 2), torch.sum)
    assert race(torch.neg_, lambda x: x[second])


def test_memory_freed_while_another_stream_uses_it():
    def run(protect, size=4):
        def program(main, side):
            x = ones()
            side.wait_stream(main)
            on(side, x.sum)
            protect(main, side, x)
            del x
            ones(0, size)

        return findings(program)

    assert run(lambda main, side, x: None) == ["record-stream"]
    assert run(lambda main, side, x: None, size=128) == ["record-stream"]  # one block of 512 bytes
    assert run(lambda main, side, x: x.record_stream(side)) == []
    assert run(lambda main, side, x: main.wait_stream(side)) == []

    def record_a_stream_that_waits(main, side, x):
        third = RUNTIME.Stream()
        third.wait_stream(side)
        x.record_stream(third)

    assert run(record_a_stream_that_waits) == []


def hold(stream):
    """As a collective would whose peers have not come. Returns the ticket."""
    handle = stream.cuda_stream if TYPE == "cuda" else stream.sycl_queue
    return native.calls().rankwise_hold(handle, stream.device_index)


def test_the_host_runs_ahead_of_a_held_stream():
    def step(source, pinned):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(ones().normal_())
        copied = source.to(weight.device, non_blocking=True)
        source += 1  # too late for the copy, unless the memory were pinned
        hidden = torch.nn.functional.dropout(weight * copied + torch.arange(4, device=TYPE), 0.5)
        hidden[torch.multinomial(ones(), 2)].sum().backward()
        torch.optim.AdamW([weight], fused=True).step()
        weight.untyped_storage().resize_(1024)
        pinned.copy_(weight.detach(), non_blocking=True)

    step(torch.ones(4), expected := torch.zeros(4).pin_memory())
    ticket = hold(RUNTIME.current_stream())
    step(torch.ones(4), found := torch.zeros(4).pin_memory())
    assert (found.tolist(), RUNTIME.current_stream().query()) == ([0] * 4, False)
    assert on(RUNTIME.Stream(), lambda: ones().sum().item()) == 4
    native.release(ticket)
    assert found.tolist() == expected.tolist() != [0] * 4


def test_a_kernel_that_was_put_off_fails_at_the_next_wait():
    index, ticket = ones(0, 1).long(), hold(RUNTIME.current_stream())
    ones()[index + 9]
    native.release(ticket)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        ones().tolist()


def test_autograd_orders_its_own_streams():
    def program(main, side):
        weight = ones().requires_grad_()
        side.wait_stream(main)
        hidden = on(side, lambda: (weight * 2).sin())
        main.wait_stream(side)
        (hidden * weight).sum().backward()
        weight.grad.tolist()

    assert findings(program) == []


if __name__ == "__main__":
    cases = {name: case for name, case in globals().items() if name.startswith("test_")}
    chosen = sys.argv[3:] or cases
    Path(sys.argv[2]).write_text(json.dumps({name: in_a_fork(cases[name]) for name in chosen}))
