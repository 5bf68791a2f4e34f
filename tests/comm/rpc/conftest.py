import pytest


@pytest.fixture(params=[False, True], ids=["clear", "encrypted"])
def encrypts(request, monkeypatch):
    """For the servers and clients that a test starts, which `three_servers` are not."""
    monkeypatch.setenv("SPARSELOOM_ENCRYPT", str(int(request.param)))
    return request.param
