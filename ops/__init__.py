"""The built-in ops. Importing this package registers them."""

from ..core.op_def import built_in_op as __getattr__  # noqa: F401
from .aten import gradient, guards  # noqa: F401
from .distributed import groups  # noqa: F401
from .distributed.collective_comm import CollectiveComm
from .distributed.send_recv import RemoteRecv, RemoteSend
from .embedding import features, merged  # noqa: F401
from .embedding.gpups import PullGpupsSparse, PushGpupsSparse
from .embedding.lookup import PooledLookup
from .optim import clipping, dense_step, sparse_step  # noqa: F401
from .optim.manual_commit import (
    SparseGradientCommitAsync,
    SparseGradientCommitClose,
    SparseGradientCommitWait,
)
from .table import contents  # noqa: F401
from .table.flat import LocalLookupFlat, LocalUpdateFlat, WarmupLocalLookupFlatCudaRegion
from .table.retention import TableRecord, TableShrink
from .table.retrieval import TableCounts, TableLogProbabilities, TableSample, TableTopK
from .table.rows import TableContains, TableErase, TableLookup, TablePut, TableUpdate

# The other ops may change, as long as graph files that hold them still load: see `older_names`.
__all__ = [
    "CollectiveComm",
    "LocalLookupFlat",
    "LocalUpdateFlat",
    "PooledLookup",
    "PullGpupsSparse",
    "PushGpupsSparse",
    "RemoteRecv",
    "RemoteSend",
    "SparseGradientCommitAsync",
    "SparseGradientCommitClose",
    "SparseGradientCommitWait",
    "TableContains",
    "TableCounts",
    "TableErase",
    "TableLogProbabilities",
    "TableLookup",
    "TablePut",
    "TableRecord",
    "TableSample",
    "TableShrink",
    "TableTopK",
    "TableUpdate",
    "WarmupLocalLookupFlatCudaRegion",
]
