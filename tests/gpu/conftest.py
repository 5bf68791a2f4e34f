"""What the driver's double cannot show: CUDA's own kernels, allocator, generator and NCCL."""

import pytest
import torch


@pytest.fixture(autouse=True)
def needs_a_gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    for name, value in {"NET": "Socket", "SOCKET_IFNAME": "lo", "RAS_ENABLE": "0"}.items():
        monkeypatch.setenv(f"NCCL_{name}", value)
