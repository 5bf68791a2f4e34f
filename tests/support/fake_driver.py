"""A double of `cuda.bindings.driver` that is as late and as unforgiving as CUDA may be.

A copy happens only when something waits for it, and then moves the bytes that are there by that
time. One that is not ordered after the kernels that made its source moves garbage. Freed memory is
overwritten. Breaches of the driver's rules are collected in `breaches`.
"""

import bisect
import contextlib
import ctypes
import functools
import itertools
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
from cuda.bindings import driver as real

SUCCESS = real.CUresult.CUDA_SUCCESS


@dataclass
class Stream:
    work: list = field(default_factory=list)
    done: int = 0
    # For each stream, how many of its kernels come before whatever is added to this one.
    after: Counter = field(default_factory=Counter)


@dataclass
class Event:
    flags: int
    place: tuple | None = None
    after: Counter = field(default_factory=Counter)
    time: float | None = None


@dataclass
class Allocation:
    memory: np.ndarray
    streams: set
    last_kernel: tuple = (0, 0)


@functools.cache
def has_real_driver():
    try:
        real.cuInit(0)
    except RuntimeError:
        return False
    return True


def check_signature(name, arguments):
    """The real function converts its arguments before it looks for the driver."""
    if not has_real_driver():  # which would take the made-up handles seriously
        try:
            getattr(real, name)(*arguments)
        except RuntimeError:
            return
        raise AssertionError(f"{name} did not reach for the driver")


def stream_of(handle):
    """torch's default stream is number 0 here. The handle 0 may mean the thread's own instead."""
    return {real.CU_STREAM_LEGACY: 0, 0: real.CU_STREAM_PER_THREAD}.get(int(handle), int(handle))


def call(needs_context=True, results=0):
    def decorate(method):
        name = method.__name__

        @functools.wraps(method)
        def run(self, *arguments):
            if name == "cuEventSynchronize":
                assert self.may_finish.wait(60)
            with self.working(), self._lock:
                if (kinds := (name, *map(type, arguments))) not in self.checked:
                    check_signature(name, arguments)
                    self.checked.add(kinds)
                self.calls.append((name, threading.current_thread().name))
                if needs_context and not self._contexts():
                    self.breaches.append(f"{name} without a context")
                if code := self.fault(name):
                    return (code, *[None] * results)
                result = method(self, *arguments)
                if results == 0:
                    return (result or SUCCESS,)
                return (SUCCESS, *result) if results > 1 else (SUCCESS, result)

        return run

    return decorate


class FakeDriver:
    POISON = 0xFF
    # As float32 it is a small, usable gradient.
    HARMLESS = 0x3A
    is_idle = False

    def __init__(self):
        self._lock, self._thread, self._numbers = (
            threading.RLock(),
            threading.local(),
            itertools.count(16),
        )
        self._streams, self._device, self._starts = defaultdict(Stream), {}, []
        self._freed_host = []
        self.events, self.pinned, self.checked = {}, {}, set()
        self.may_finish = threading.Event()
        self.reset()

    def reset(self):
        self.calls, self.breaches, self.copies = [], [], []
        self.seconds = Counter()
        self.fault, self.active_devices = lambda name: None, {0}
        self.may_finish.set()

    def count(self, name):
        return sum(called == name for called, _ in self.calls)

    @contextlib.contextmanager
    def working(self):
        """Counts, by thread, the time that the host spends on playing the device."""
        is_outermost, start = not vars(self._thread).get("is_working"), time.perf_counter()
        self._thread.is_working = True
        try:
            yield
        finally:
            if is_outermost:
                self._thread.is_working = False
                self.seconds[threading.current_thread().name] += time.perf_counter() - start

    @contextlib.contextmanager
    def idle(self):
        """For timing the host: kernels and copies touch no memory, so results mean nothing."""
        self.finish_all()
        for memory in list(self.pinned.values()):
            memory.fill(self.HARMLESS)
        self.is_idle = True
        try:
            yield
        finally:
            self.is_idle = False

    # What `fake_device` tells it.

    def new_stream(self):
        return next(self._numbers)

    def allocated(self, memory, stream):
        with self._lock:
            if memory.size:
                bisect.insort(self._starts, memory.ctypes.data)
                self._device[memory.ctypes.data] = Allocation(memory, {stream})
                self._allocation(memory.ctypes.data).last_kernel = stream, self._tick(stream)

    def freed(self, memory):
        with self.working(), self._lock:
            if memory.size:
                self._starts.remove(memory.ctypes.data)
                self._device.pop(memory.ctypes.data)
                if not self.is_idle:
                    memory.fill(self.POISON)

    def record_stream(self, address, stream):
        with self._lock:
            self._allocation(address).streams.add(stream)

    def before_kernel(self, stream, addresses):
        with self._lock:
            self._run(stream, len(self._streams[stream].work))
            tick = self._tick(stream)
            for allocation in map(self._allocation, addresses):
                allocation.last_kernel = stream, tick
                if stream not in allocation.streams:
                    self.breaches.append("a kernel uses another stream's memory unannounced")

    def later(self, stream, work):
        with self._lock:
            self._streams[stream].work.append(work)

    def finish(self, stream):
        with self._lock:
            self._run(stream, len(self._streams[stream].work))

    def finish_all(self):
        with self._lock:
            for number, stream in list(self._streams.items()):
                self._run(number, len(stream.work))

    # The driver's functions.

    @call(needs_context=False)
    def cuInit(self, flags):
        assert flags == 0

    @call(needs_context=False, results=1)
    def cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    @call(needs_context=False, results=1)
    def cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(1 + int(device))

    @call(needs_context=False, results=2)
    def cuDevicePrimaryCtxGetState(self, device):
        return 0, int(int(device) in self.active_devices)

    @call(needs_context=False)
    def cuCtxPushCurrent(self, context):
        self._contexts().append(context)

    @call(results=1)
    def cuCtxPopCurrent(self):
        return self._contexts().pop()

    @call(results=1)
    def cuStreamCreate(self, flags):
        assert flags == real.CUstream_flags.CU_STREAM_NON_BLOCKING
        return real.CUstream(self.new_stream())

    @call()
    def cuStreamWaitEvent(self, stream, event, flags):
        event, stream = self.events[int(event)], self._streams[stream_of(stream)]
        if event.place:
            stream.work.append(functools.partial(self._run, *event.place))
            stream.after |= event.after

    @call()
    def cuStreamSynchronize(self, stream):
        self.finish(stream_of(stream))

    @call(results=1)
    def cuEventCreate(self, flags):
        self.events[number := next(self._numbers)] = Event(flags)
        return real.CUevent(number)

    @call()
    def cuEventRecord(self, event, stream):
        event, own = self.events[int(event)], self._streams[stream_of(stream)]
        event.time, now = None, time.perf_counter()
        own.work.append(lambda: setattr(event, "time", now))
        event.place, event.after = (stream_of(stream), len(own.work)), own.after.copy()

    @call()
    def cuEventQuery(self, event):
        stream, place = self.events[int(event)].place
        return real.CUresult.CUDA_ERROR_NOT_READY if self._streams[stream].done < place else None

    @call()
    def cuEventSynchronize(self, event):
        self._run(*self.events[int(event)].place)

    @call(results=1)
    def cuEventElapsedTime(self, start, end):
        start, end = self.events[int(start)], self.events[int(end)]
        assert not (start.flags | end.flags) & real.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return 1000 * (end.time - start.time)

    @call()
    def cuEventDestroy(self, event):
        del self.events[int(event)]

    @call(results=1)
    def cuMemHostAlloc(self, size, flags):
        assert flags == real.CU_MEMHOSTALLOC_PORTABLE
        memory = np.full(size, self.HARMLESS if self.is_idle else self.POISON, np.uint8)
        self.pinned[memory.ctypes.data] = memory
        return memory.ctypes.data

    @call()
    def cuMemFreeHost(self, address):
        self._freed_host.append(self.pinned.pop(address))
        self._freed_host[-1].fill(self.POISON)

    @call()
    def cuMemHostRegister(self, address, size, flags):
        assert flags == real.CU_MEMHOSTREGISTER_PORTABLE
        if address in self.pinned:
            return real.CUresult.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
        self.pinned[address] = range(size)

    @call()
    def cuMemHostUnregister(self, address):
        del self.pinned[address]

    @call()
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._copy("to device", target, source, size, stream, device=target, host=source)

    @call()
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._copy("to host", target, source, size, stream, device=source, host=target)

    def _copy(self, direction, target, source, size, stream, device, host):
        allocation, own = self._allocation(device), self._streams[stream_of(stream)]
        assert device + size <= allocation.memory.ctypes.data + allocation.memory.size
        pinned = [start for start, of in self.pinned.items() if 0 <= host - start <= len(of) - size]
        self.copies.append((direction, size, pinned[0] if pinned else None))
        is_ordered = own.after[allocation.last_kernel[0]] >= allocation.last_kernel[1]

        def move(keep_mapped=allocation):
            if is_ordered:
                ctypes.memmove(target, source, size)
            else:
                ctypes.memset(target, self.POISON, size)

        if not self.is_idle:
            own.work.append(move)

    def _tick(self, stream):
        self._streams[stream].after[stream] += 1
        return self._streams[stream].after[stream]

    def _run(self, number, place):
        stream = self._streams[number]
        while stream.done < place:
            work, stream.work[stream.done] = stream.work[stream.done], None
            stream.done += 1
            work()

    def _allocation(self, address):
        allocation = self._device[self._starts[bisect.bisect(self._starts, address) - 1]]
        assert address < allocation.memory.ctypes.data + allocation.memory.size, "not on the device"
        return allocation

    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])
