"""A copy to the host with ``non_blocking=True`` has no right values until a wait covers it."""

import pytest
import torch

import mldevices as md


def started():
    return torch.arange(3.0, device="cuda").to("cpu", non_blocking=True)


def recorded(cls):
    event = cls()
    event.record()
    return event


def through_another_stream():
    other = torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    other.synchronize()


WAITS = {
    "the device": torch.cuda.synchronize,
    "the accelerator": torch.accelerator.synchronize,
    "its stream": lambda: torch.cuda.current_stream().synchronize(),
    "the accelerator's stream": lambda: torch.accelerator.current_stream().synchronize(),
    "a query": lambda: torch.cuda.current_stream().query(),
    "an event": lambda: recorded(torch.cuda.Event).synchronize(),
    "an event's query": lambda: recorded(torch.cuda.Event).query(),
    "torch.Event": lambda: recorded(torch.Event).synchronize(),
    "a stream that follows it": through_another_stream,
    "item": lambda: torch.ones(1, device="cuda").item(),
    "nonzero": lambda: torch.ones(1, device="cuda").nonzero(),
    "a blocking download": lambda: torch.ones(1, device="cuda").cpu(),
    "a blocking upload": lambda: torch.ones(1).cuda(),
}
NO_WAITS = {
    "nothing": lambda: None,
    "a kernel": lambda: torch.ones(1, device="cuda") + 1,
    "another stream": lambda: torch.cuda.Stream().synchronize(),
    "another GPU": lambda: torch.cuda.synchronize(1),
    "a stream's wait": lambda: torch.cuda.Stream().wait_stream(torch.cuda.current_stream()),
}


@pytest.mark.parametrize("name", WAITS | NO_WAITS)
def test_what_counts_as_a_wait(name):
    host = started()
    (WAITS | NO_WAITS)[name]()
    assert host.tolist() == [0, 1, 2] if name in WAITS else host.isnan().all()
    torch.cuda.synchronize()
    assert host.tolist() == [0, 1, 2] and host.is_pinned()


def test_an_event_covers_only_what_came_before_it():
    first, event, second = started(), recorded(torch.cuda.Event), started()
    event.synchronize()
    assert first.tolist() == [0, 1, 2] and second.isnan().all()


def test_a_copy_into_a_buffer_waits_unless_that_is_pinned():
    x, pageable, pinned = (
        torch.arange(2, device="cuda"),
        torch.zeros(2),
        torch.zeros(4).pin_memory(),
    )
    assert pageable.copy_(x, non_blocking=True).tolist() == [0, 1]
    pinned[1:3].copy_(x, non_blocking=True)
    assert pinned.isnan().tolist() == [False, True, True, False]
    pinned[1:3].copy_(x + 5, non_blocking=True)
    torch.cuda.synchronize()
    assert pinned.tolist() == [0, 5, 6, 0]


def test_the_gpu_itself_needs_no_wait():
    assert started().cuda(non_blocking=True).tolist() == [0, 1, 2]


def test_a_dropped_target_is_not_written_later():
    started()
    reused = [torch.full((3,), 7.0).pin_memory() for _ in range(8)]
    torch.cuda.synchronize()
    assert all(x.eq(7).all() for x in reused)


@pytest.mark.parametrize(("count", "size"), [(1, 3), (20, 3), (2, 1 << 20)])
def test_our_own_downloads_wait(count, size):
    there = [torch.full((size,), float(i), device="cuda") for i in range(count)]
    assert all(x.eq(i).all() for i, x in enumerate(there | md.cpu_device(non_blocking=True)))
