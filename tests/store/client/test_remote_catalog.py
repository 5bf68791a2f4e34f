"""What one client of a store sees of another, and what `connect` refuses."""

import contextlib
import itertools

import pytest
import torch
from helpers import assert_equal, refused
from servers import TOKEN, eventually, open_files
from table_servers import KINDS, connect, needs_shared_memory, status

import sparseloom as sl
from sparseloom.comm.rpc.connection import Connection
from sparseloom.store.options import parse_options

IDS, ONES = torch.arange(30), torch.ones(30, 2)


@pytest.fixture(params=["shm", "tcp", "mixed"])
def kind(request):
    return request.param


@pytest.fixture
def first(three_servers, kind):
    with connect(three_servers, kind) as store:
        yield store


@pytest.fixture
def second(three_servers, kind):
    with connect(three_servers, kind) as store:
        yield store


def make(store, name="users", dim=2):
    return store.create_table(name, dim, lr=1.0, init="zeros")


def load(table, value):
    source = sl.Embedding(table.dim, table=make(sl.Store(), dim=table.dim))
    source.table.put(IDS, torch.full((30, table.dim), value))
    sl.Embedding(table.dim, table=table).load_state_dict(source.state_dict())


def test_a_table_outlives_the_client_that_made_it(first, second):
    make(first).put(IDS, ONES)
    first.close()
    assert_equal(second.table("users").items(), (IDS, ONES))


def test_a_table_that_another_client_dropped_and_made_anew(first, second):
    make(first).put(IDS, ONES)
    old = second.table("users")
    assert_equal(old.lookup(IDS), ONES)
    first.drop_table("users")
    assert second.table_names() == []
    new = make(first, dim=3)
    for call in (old.lookup, old.erase, old.contains, lambda ids: old.update(ids, ONES)):
        with refused("'users' was dropped", new):
            call(IDS)
    new.put([1], [[1, 2, 3]])
    assert second.table("users").lookup(1).tolist() == [1, 2, 3]


def test_a_name_finds_the_new_table_once_the_old_one_has_been_missed(first, second):
    make(first).put(IDS, ONES)
    with sl.use_store(second):
        assert_equal(sl.local_lookup_flat(IDS, 2, "users"), ONES)
        first.drop_table("users")
        make(first).put(IDS, 2 * ONES)
        with refused("'users' was dropped"):
            sl.local_lookup_flat(IDS, 2, "users")
        assert_equal(sl.local_lookup_flat(IDS, 2, "users"), 2 * ONES)


def test_an_update_from_before_a_load_is_refused(first, second):
    ours, theirs = make(first), second.table("users")
    theirs.lookup(IDS[:1])
    load(ours, 5.0)
    with refused("was loaded since", ours):
        theirs.update(IDS, ONES)
    load(ours, 7.0)
    assert theirs.lookup(IDS[0]).tolist() == [7, 7]
    theirs.update(IDS, ONES)
    ours.update(IDS, ONES)
    assert_equal(ours.lookup(IDS), 5 * ONES)


def test_read_only(three_servers, kind, first):
    table = make(first)
    table.put(IDS, ONES)
    with connect(three_servers, kind, read_only=True) as reader:
        seen = reader.table("users")
        module = sl.Embedding(2, table=seen)
        for call in (
            lambda: seen.update(IDS, ONES),
            lambda: seen.put(IDS, 2 * ONES),
            lambda: seen.erase(IDS),
            lambda: load(seen, 3.0),
            lambda: sl.SparseAdam(module),
            lambda: reader.drop_table("users"),
            lambda: make(reader, "other"),
        ):
            with refused("read_only", table):
                call()
        assert_equal((seen.items(), module(IDS).detach()), ((IDS, ONES), ONES))
        assert reader.table_names() == ["users"]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_tokens(three_servers, monkeypatch, transport):
    address = three_servers[0].address
    monkeypatch.delenv("SPARSELOOM_TOKEN", raising=False)
    for token in (None, "", TOKEN + "!"):
        with pytest.raises(sl.AuthenticationError, match="wrong token or none"):
            sl.connect(address, token=token, transport=transport)
    monkeypatch.setenv("SPARSELOOM_TOKEN", TOKEN)
    with sl.connect(address, transport=transport) as store:
        assert store.table_names() == []


@pytest.mark.parametrize(
    ("addresses", "options", "message"),
    [
        ([], {}, "number of addresses"),
        (None, {}, "string or a list"),
        ("", {}, "host:port"),
        ([7], {}, "host:port"),
        ("{0},{0}", {}, "one server twice"),
        ("{0}", {"transport": "udp"}, "transport must be"),
        ("{0}", {"timeout": -1}, "timeout must be"),
    ],
)
def test_bad_arguments_of_connect(three_servers, addresses, options, message):
    if isinstance(addresses, str):
        addresses = addresses.format(three_servers[0].address)
    with refused(message):
        sl.connect(addresses, token=TOKEN, **options)


def wrong_lists(servers):
    lists = (each for count in (1, 2, 3) for each in itertools.permutations(servers, count))
    return [[server.address for server in each] for each in lists if list(each) != servers]


def test_a_list_in_the_wrong_order_or_of_the_wrong_length(three_servers):
    with connect(three_servers, "shards") as store:
        make(store)
    for addresses in wrong_lists(three_servers):
        with refused("is shard . of 3, but the list makes it shard"):
            sl.connect(addresses, token=TOKEN)


def test_a_list_that_is_too_long(three_servers):
    with connect(three_servers, "tcp") as store:
        make(store)
    with refused("is shard 0 of 1, but the list makes it shard 0 of 3"):
        connect(three_servers, "shards")


@pytest.mark.parametrize("order", [(0,), (0, 1), (0, 2, 1), (2, 1, 0)])
def test_a_wrong_list_that_was_given_while_the_servers_were_empty(three_servers, order):
    addresses = [three_servers[number].address for number in order]
    with sl.connect(addresses, token=TOKEN) as early, connect(three_servers, "shards") as store:
        table = make(store)
        with refused("is shard . of 3, but the list makes it shard", table):
            early.table("users")
        with refused("another list", table):
            make(early, "other")


def test_a_drop_through_a_part_of_the_list(three_servers):
    with connect(three_servers, "tcp") as early, connect(three_servers, "shards") as store:
        with refused("is shard 0 of 3, but the list makes it shard 0 of 1", make(store)):
            early.drop_table("users")
        assert store.table_names() == ["users"]


def test_a_drop_that_stopped_halfway_can_be_repeated(three_servers):
    with connect(three_servers, "shards") as store:
        uid = make(store)._handle.settled().uid
        with Connection(three_servers[1].address, TOKEN, "table") as connection:
            connection.request("drop", {"uid": uid})
        store.drop_table("users")
    assert [status(server)["tables"] for server in three_servers] == [[], [], []]


def test_a_modules_table_lasts_until_its_last_holder_lets_go(three_servers, kind, first, second):
    def tables():
        return [len(status(server)["tables"]) for server in three_servers[: KINDS[kind][1]]]

    made = first._catalog.create_held("held", *parse_options(2, seed=0))
    held = second._catalog.hold(made.uid)
    del made
    assert first.table_names() == []
    assert (len(held), set(tables())) == (0, {1})
    second.close()
    eventually(lambda: not any(tables()))


@needs_shared_memory
def test_a_reader_of_an_empty_table_notices_a_load_that_freed_its_memory(three_servers):
    with connect(three_servers, "shm") as writer, connect(three_servers, "shm") as reader:

        def use_up_a_page():
            make(writer, "filler", 1024).put(IDS[:1], torch.ones(1, 1024))
            writer.drop_table("filler")

        # Small blocks share a page, and here no lasting one shares it with the table's header.
        for _ in range(3):
            use_up_a_page()
        table, seen = make(writer), reader.table("users")
        assert not seen.lookup(IDS).any()
        for _ in range(3):
            use_up_a_page()
        load(table, 5.0)
        assert_equal(seen.lookup(IDS), 5 * ONES)


def bytes_of_rows(server):
    """What the server's arenas hold, whoever has touched their pages."""
    arenas = {}
    for link, name in open_files(server.pid).items():
        if "sparseloom-rows" in name:
            with contextlib.suppress(FileNotFoundError):  # it has just been freed
                facts = link.stat()
                arenas[facts.st_ino] = 512 * facts.st_blocks
    return sum(arenas.values())


@needs_shared_memory
def test_a_drop_gives_memory_back_while_a_reader_still_maps_it(three_servers):
    server, ids = three_servers[0], torch.arange(12_000)
    with connect(three_servers, "shm") as writer, connect(three_servers, "shm") as reader:
        before = bytes_of_rows(server)
        make(writer, dim=1024).put(ids, torch.ones(12_000, 1024))
        # The optimizer's session stays open, and must not hold on to the table.
        module = sl.Embedding(1024, table=writer.table("users"))
        optimizer = sl.SparseSGD(module, 0.5)
        module(ids[:2]).sum().backward()
        optimizer.step()
        optimizer.wait()
        seen = reader.table("users")
        assert seen.lookup(ids).all()
        assert bytes_of_rows(server) > before + (44 << 20)
        writer.drop_table("users")
        eventually(lambda: bytes_of_rows(server) <= before + (2 << 20))
        with refused("was dropped"):
            seen.lookup(ids)
