import msgpack
import msgspec
import pytest

from sparseloom.comm import hosts
from sparseloom.comm.rpc import wire
from sparseloom.core import errors
from sparseloom.core.errors import InvalidArgumentError
from sparseloom.core.limits import MAX_HEADER_BYTES, MAX_HEADER_ITEMS, MAX_REASON_LENGTH

HEADER = wire.Header("op", 7, b"instance", [3, 0], {"name": "x", "ranks": [1, 2]})
ENTRIES = {
    **{"version": 3, "op": "op", "number": 7, "instance": b"instance", "sizes": [3, 0]},
    **{"fields": HEADER.fields, "in_pieces": False, "caught_up": False},
}


def test_a_header_survives_the_trip_and_no_part_of_it_does():
    data = wire.encode_header(HEADER)
    assert data == msgpack.packb(ENTRIES)
    assert wire.decode_header(data) == HEADER
    for length in range(len(data)):
        with pytest.raises(InvalidArgumentError):
            wire.decode_header(data[:length])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (msgpack.packb({"version": 99}), "protocol version 99"),
        (msgpack.packb([1]), "must be a map"),
        (bytes(MAX_HEADER_BYTES + 1), "1,048,577"),
        (b"\xdd\xff\xff\xff\xff", "cannot be read"),
        (b"\x91" * 100_000, "cannot be read"),
        (
            msgpack.packb(ENTRIES | {"fields": {"x": [0] * (MAX_HEADER_ITEMS + 1)}}),
            "cannot be read",
        ),
        (msgpack.packb(ENTRIES | {"instance": "YQ=="}), "bytes.*str.*instance"),
        (msgpack.packb({"version": 3}), "missing required field `op`"),
    ],
    ids=["version", "no map", "oversized", "huge array", "deep", "items", "type", "incomplete"],
)
def test_bad_headers(data, message):
    with pytest.raises(InvalidArgumentError, match=message):
        wire.decode_header(data)


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (int, 1, True),
        (bool, False, 0),
        (float, 2, "2"),
        (str, "", b""),
        (bytes, b"", "YQ=="),
        (list[int], [1], [1, 2.0]),
        (dict[str, int], {"a": 1}, {b"a": 1}),
        (list[list[str]], [["a"]], ["a"]),
    ],
)
def test_fields_are_strictly_typed(kind, good, bad):
    message = msgspec.defstruct("Message", [("x", kind)])
    assert wire.parse_fields({"x": good, "other": 1}, message).x == good
    for fields in ({"x": bad}, {"x": None}, {}):
        with pytest.raises(InvalidArgumentError, match=r"invalid field: .*`(\$\.)?x"):
            wire.parse_fields(fields, message)
    assert wire.read_field({"x": good}, "x", kind) == good
    with pytest.raises(InvalidArgumentError, match=r"\$\.x"):
        wire.read_field({"x": bad}, "x", kind)


def test_a_field_name_that_is_no_str_spoils_the_request_but_not_its_header():
    header = wire.decode_header(msgpack.packb(ENTRIES | {"fields": {b"x": 1}}))
    with pytest.raises(InvalidArgumentError, match="invalid field"):
        wire.read_field(header.fields, "x", int)


def test_errors_keep_their_class_and_others_become_the_base():
    for kind in vars(errors).values():
        if isinstance(kind, type):
            error = wire.error_from(wire.error_fields(kind("why")))
            assert (type(error), str(error)) == (kind, "why")
    error = wire.error_from(wire.error_fields(KeyError("x" * 10**6)))
    assert type(error) is errors.SparseloomError
    assert str(error).startswith("KeyError") and len(str(error)) <= MAX_REASON_LENGTH
    assert type(wire.make_error("SystemExit", "")) is errors.SparseloomError


@pytest.mark.parametrize(
    ("address", "parts"),
    [("host:1", ("host", 1)), ("tcp://127.0.0.1:80", ("127.0.0.1", 80)), ("[::1]:9", ("::1", 9))],
)
def test_addresses(address, parts):
    assert hosts.parse_address(address) == parts
    assert hosts.parse_address(hosts.format_address(*parts)) == parts


@pytest.mark.parametrize("address", ["", "host", ":1", "h:0", "h:65536", "h:x", "ipc://a:1", None])
def test_bad_addresses(address):
    with pytest.raises(InvalidArgumentError, match="host:port"):
        hosts.parse_address(address)
