"""The store that a job's ranks share: one shard on each host, or servers that the user names."""

import os
from functools import partial

from ...comm.environment import report_servers
from ...comm.hosts import address_towards
from ...comm.job import Job
from ...comm.rpc.server_process import start_server
from ...store.catalog import Catalog, swap_default_catalog
from ...store.client.cluster import Cluster
from ...store.client.remote_catalog import RemoteCatalog
from ...store.commit.pending import sent, settle_steps

_catalog: RemoteCatalog | None = None


def job_catalog() -> RemoteCatalog | None:
    return _catalog


def open_job_store(job: Job) -> None:
    global _catalog
    named = os.environ.get("SPARSELOOM_STORE", "").replace(",", " ").split()
    if not named and job.member is None:
        return
    _catalog = _connect(job, named)
    job.on_leaving.append(partial(_leave, swap_default_catalog(_catalog)))


def _connect(job: Job, named: list[str]) -> RemoteCatalog:
    member = job.member
    if named or member is None:
        cluster = Cluster(named, None, "auto", job.timeout, False)
        report_servers(job.server.address, named)
        return RemoteCatalog(cluster)
    server, token = None, job.server.token
    if member.hosts.index(member.hosts[job.rank]) == job.rank:
        host = address_towards(job.server_ip)
        server = start_server("store.server.table_server", host=host, token=token)
    try:
        own = server.address.encode() if server else b""
        addresses = [each.decode() for each in member.client.barrier("shards", None, own) if each]
        cluster = Cluster(addresses, token, "auto", job.timeout, False)
        member.client.barrier("connected")
    finally:
        if server is not None:
            server.release()  # it now lives for as long as it has clients
    report_servers(job.server.address, addresses)
    return RemoteCatalog(cluster, server)


def _leave(earlier: Catalog, normally: bool) -> None:
    # The connection stays open, so that a model can still be saved after shutdown().
    global _catalog
    _catalog = None
    swap_default_catalog(earlier)
    if normally:
        settle_steps(of_any_thread=True)
    else:
        sent.clear()
