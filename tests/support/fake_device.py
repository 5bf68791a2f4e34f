"""A device for torch's CPU build, whose memory and streams belong to `fake_driver`.

Its tensors are ordinary ones of torch's spare backend, so mixing them with CPU tensors fails as it
does with CUDA. Registering it changes the whole process: see `test_on_the_double.py`.
An exception in a backward pass on this device makes torch abort.
"""

import contextlib
import sys
import threading
import weakref

import numpy as np
import torch
from fake_driver import FakeDriver
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

from sparseloom.core.device import driver as our_driver
from sparseloom.imperative.tracing.python_state import kinds

TYPE = "fakecuda"
aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These take tensors of two devices in CUDA too.
_CROSSING = (aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_)
_kept = []


class Stream(torch.Stream):
    def __new__(cls, number, device=None):
        kind = torch._C._autograd.DeviceType.PrivateUse1.value
        return super().__new__(cls, stream_id=number, device_index=0, device_type=kind)

    @property
    def cuda_stream(self):
        return self.stream_id

    def synchronize(self):
        self.driver.finish(self.stream_id)


class Module(_DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    ExternalStream = Stream

    def __init__(self, driver):
        self._driver, self._thread = driver, threading.local()

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", None) or Stream(0)

    @contextlib.contextmanager
    def device(self, index):
        before, self._thread.device = self.current_device(), index
        try:
            yield
        finally:
            self._thread.device = before

    def current_device(self):
        return getattr(self._thread, "device", 0)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before
            # torch selects the earlier device again, which starts its context.
            self._driver.active_devices.add(self.current_device())

    def is_current_stream_capturing(self):
        return False

    def _sleep(self, cycles):
        """Its copies are as late as can be already."""

    def set_device(self, index):
        assert index == 0

    def Stream(self):
        return Stream(self._driver.new_stream())

    def synchronize(self, device=None):
        self._driver.finish_all()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def _over(storage, like, device):
    if device.type == "cpu":
        tensor = torch.empty(0, dtype=like.dtype, device="cpu")
    else:
        tensor = torch._C._acc.create_empty_tensor((0,), like.dtype)
    place = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *place)
    return tensor


def _alias(storage, device):
    return torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )


def _needs_own_kernel(name):
    """torch would run these through their `out=` forms, which need storage that can grow."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        (
            name.startswith(("aten::copy_", "aten::arange", "aten::randperm", "aten::eye"))
            and "sparse" not in name
        )
        or name == "aten::abs"
        or (
            name.startswith("aten::")
            and has(name, "CPU")
            and has(name, "CompositeExplicitAutogradNonFunctional")
        )
    )


def _computing(func, args, kwargs):
    return func(*args, **kwargs)


def _without_computing(func, args, kwargs):
    """Results of the right shapes, which have no values."""
    if func._schema.is_mutable:
        return kwargs.get("out", args[0])
    args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
    kwargs |= {"device": "meta"} if "device" in kwargs else {}
    new = lambda each: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype)  # noqa: E731
    return tree_map_only(torch.Tensor, new, func(*args, **kwargs))


def install(driver):
    module, Stream.driver = Module(driver), driver
    _setup_privateuseone_for_python_backend(TYPE, module)
    device, cpu = torch.device(TYPE, 0), torch.device("cpu")

    def to_device(host):
        """Takes over the memory of a new CPU tensor."""
        memory = host.untyped_storage()
        storage = _alias(memory, device)
        block = np.asarray(torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory).numpy())
        driver.allocated(block, module.current_stream().cuda_stream)
        weakref.finalize(storage, driver.freed, block).atexit = False
        return _over(storage, host, device)

    def run(func, *args, **kwargs):
        with driver.working(), _disable_current_modes(), torch.no_grad():
            return _run(func, args, kwargs)

    def _run(func, args, kwargs):
        if func.overloadpacket is aten.record_stream:
            address = args[0].untyped_storage().data_ptr()
            return driver.record_stream(address, args[1].stream_id) if args[0].numel() else None
        if func in (aten.set_.source_Storage, aten.set_.source_Storage_storage_offset):
            tensor, storage, *place = args
            place = place or (0, [storage.nbytes() // tensor.element_size()], [1])
            set_storage = aten.set_.source_Storage_storage_offset
            return set_storage.redispatch(_CPU_KERNEL, tensor, storage, *place)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if func.overloadpacket not in _CROSSING and any(t.is_cpu and t.ndim for t in tensors):
            raise RuntimeError(f"{func}: expected all tensors to be on the same device")
        if func is aten.copy_.default and args[0].is_cpu and any([*args[2:], *kwargs.values()]):
            # With non_blocking, the host has the values only once it has waited for the stream.
            target, values = args[0], args[1].cpu()
            driver.later(module.current_stream().cuda_stream, lambda: target.copy_(values))
            return target.fill_(-7)
        originals = {}

        def to_host(value):
            if isinstance(value, torch.device):
                return cpu
            if not isinstance(value, torch.Tensor) or value.is_cpu:
                return value
            host = _over(_alias(value.untyped_storage(), cpu), value, cpu)
            originals[id(host)] = value, host
            return host

        def back(host):
            if id(host) not in originals:
                return host if any(host is each for each in tensors) else to_device(host)
            return originals[id(host)][0]

        args, kwargs = tree_map(to_host, (args, kwargs))
        if func.overloadpacket in (aten.empty, aten.empty_strided):
            result = func(*args, **kwargs)
            if not driver.is_idle:
                result.untyped_storage().fill_(driver.POISON)
            return to_device(result)
        used = [each.data_ptr() for each, _ in originals.values() if each.numel()]
        driver.before_kernel(module.current_stream().cuda_stream, used)
        compute = _without_computing if driver.is_idle else _computing
        return tree_map_only(torch.Tensor, back, compute(func, args, kwargs))

    fallback, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(run, "PrivateUse1")
    _kept.extend([fallback, library])
    for name in ("view", "as_strided", "_reshape_alias", "unfold", "view_as_real"):
        func = getattr(aten, name).default
        library.impl(
            name, lambda *a, f=func, **k: f.redispatch(_CPU_KERNEL, *a, **k), "PrivateUse1"
        )
    for name in filter(_needs_own_kernel, torch._C._dispatch_get_all_op_names()):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        func = getattr(getattr(aten, packet), overload or "default")
        library.impl(func, lambda *a, f=func, **k: run(f, *a, **k), "PrivateUse1")

    # torch would pin the result of a non_blocking copy, which the spare backend cannot.
    def to_copy(tensor, **options):
        if options.get("non_blocking") and options.get("device") == cpu:
            dtype = options.get("dtype") or tensor.dtype
            return torch.empty(tensor.shape, dtype=dtype, device=cpu).copy_(tensor, True)
        composite = torch._C.DispatchKey.CompositeExplicitAutograd
        return aten._to_copy.default._op_dk(composite, tensor, **options)

    library.impl("_to_copy", to_copy, "PrivateUse1")
    # The spare backend has no allocator, through which torch would copy a storage.
    deep_copy = torch.Tensor.__deepcopy__
    torch.Tensor.__deepcopy__ = lambda tensor, memo: (
        tensor.detach().clone() if tensor.device == device else deep_copy(tensor, memo)
    )
    return device


def stand_in_for_cuda():
    """Returns the driver and the device that this process has from now on."""
    driver = sys.modules["cuda.bindings.driver"] = FakeDriver()
    device = install(driver)
    our_driver.DEVICE_TYPE = device.type
    # These stand in for kernels, so their variables are not the state of a traced function.
    kinds._TRUSTED.update([__name__, FakeDriver.__module__])
    kinds.author_of.cache_clear()
    return driver, device
