"""The table step on RocksDB, with direct I/O and a given amount of memory."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from workload import EPS, LR, TABLES

KEY = np.dtype([("table", "u1"), ("id", ">u8")])


def keys_of(table: int, ids: np.ndarray) -> list[bytes]:
    keys = np.empty(len(ids), KEY)
    keys["table"], keys["id"] = table, ids.view(np.uint64)
    return as_bytes(keys)


def as_bytes(rows: np.ndarray) -> list[bytes]:
    return rows.view(f"V{rows.nbytes // len(rows)}").ravel().tolist()


class RocksTables(contextlib.AbstractContextManager):
    """A value is a row and its row-wise Adagrad state. It keeps no log, as ours keeps none."""

    def __init__(self, folder: str, pieces: Callable[[int], Iterator], rows: int, memory: int):
        import rocksdict

        options, blocks = rocksdict.Options(raw_mode=True), rocksdict.BlockBasedOptions()
        blocks.set_block_cache(rocksdict.Cache(memory * 3 // 4))
        blocks.set_bloom_filter(10, False)
        options.set_block_based_table_factory(blocks)
        options.set_write_buffer_size(memory // 8)  # it has two
        options.set_use_direct_reads(True)
        options.set_use_direct_io_for_flush_and_compaction(True)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        self._db, self._batch = rocksdict.Rdict(f"{folder}/db", options), rocksdict.WriteBatch
        self._writing, reading = rocksdict.WriteOptions(), rocksdict.ReadOptions()
        self._writing.disable_wal = True
        reading.set_async_io(True)
        self._db.set_read_options(reading)
        ids, values = (torch.cat(each).numpy() for each in zip(*pieces(rows), strict=True))
        order = np.argsort(ids.view(np.uint64))
        records = as_bytes(np.pad(values[order], ((0, 0), (0, 1))))
        moving = rocksdict.IngestExternalFileOptions()
        moving.set_move_files(True)
        for table in range(TABLES):
            writer = rocksdict.SstFileWriter(options)
            writer.open(path := f"{folder}/{table}.sst")
            for key, record in zip(keys_of(table, ids[order]), records, strict=True):
                writer[key] = record
            writer.finish()
            self._db.ingest_external_file([path], moving)

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def step(self, ids: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
        found, batch = torch.empty_like(grad), self._batch(raw_mode=True)
        for table in range(TABLES):
            distinct, places = ids[:, table].unique(return_inverse=True)
            keys = keys_of(table, distinct.numpy())
            records = torch.frombuffer(bytearray().join(self._db.get(keys)), dtype=torch.float32)
            rows, state = records.view(len(keys), -1).split(grad.shape[2], 1)
            found[:, table] = rows[places]
            sums = torch.zeros(rows.shape).index_add_(0, places, grad[:, table])
            state += sums.square().mean(1, keepdim=True)
            rows -= LR * sums / (state.sqrt() + EPS)
            for key, record in zip(
                keys, as_bytes(records.view(len(keys), -1).numpy()), strict=True
            ):
                batch.put(key, record)
        self._db.write(batch, self._writing)
        return found
