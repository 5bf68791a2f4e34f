"""The public names. Importing this module loads the whole library, torch included."""

import torch as _torch

from . import ops as ops
from .core import older_modules as _older_modules
from .core.dispatch import apply as apply
from .core.dispatch import emit as emit
from .core.effects import Effects as Effects
from .core.errors import AuthenticationError as AuthenticationError
from .core.errors import CheckpointError as CheckpointError
from .core.errors import CollectiveMismatchError as CollectiveMismatchError
from .core.errors import CommitError as CommitError
from .core.errors import DeviceError as DeviceError
from .core.errors import DiskError as DiskError
from .core.errors import InvalidArgumentError as InvalidArgumentError
from .core.errors import MissingRuleError as MissingRuleError
from .core.errors import OpCheckError as OpCheckError
from .core.errors import OutOfMemoryError as OutOfMemoryError
from .core.errors import PeerLostError as PeerLostError
from .core.errors import SparseloomError as SparseloomError
from .core.errors import TraceError as TraceError
from .core.errors import WaitTimeoutError as WaitTimeoutError
from .core.op_def import OpDef as OpDef
from .core.tensor_spec import TensorSpec as TensorSpec
from .core.trait import op_trait as op_trait
from .graph.graph import Graph as Graph
from .imperative.checkpoints.loading import load_checkpoint as load_checkpoint
from .imperative.checkpoints.one_table import read_table as read_table
from .imperative.checkpoints.planner import LoadPlanner as LoadPlanner
from .imperative.checkpoints.saving import save_checkpoint as save_checkpoint
from .imperative.compat.flat import local_lookup_flat as local_lookup_flat
from .imperative.compat.flat import local_update_flat as local_update_flat
from .imperative.compat.flat import (
    warmup_local_lookup_flat_cuda_region as warmup_local_lookup_flat_cuda_region,
)
from .imperative.compat.gpups import pull_gpups_sparse as pull_gpups_sparse
from .imperative.compat.gpups import push_gpups_sparse as push_gpups_sparse
from .imperative.compat.kvstore import KVStore as KVStore
from .imperative.compat.manual_commit import (
    sparse_gradient_commit_async as sparse_gradient_commit_async,
)
from .imperative.compat.manual_commit import (
    sparse_gradient_commit_close as sparse_gradient_commit_close,
)
from .imperative.compat.manual_commit import (
    sparse_gradient_commit_wait as sparse_gradient_commit_wait,
)
from .imperative.compat.torchrec import from_torchrec as from_torchrec
from .imperative.distributed.collectives import all_gather as all_gather
from .imperative.distributed.collectives import all_reduce_max as all_reduce_max
from .imperative.distributed.collectives import all_reduce_min as all_reduce_min
from .imperative.distributed.collectives import all_reduce_prod as all_reduce_prod
from .imperative.distributed.collectives import all_reduce_sum as all_reduce_sum
from .imperative.distributed.collectives import all_to_all as all_to_all
from .imperative.distributed.collectives import broadcast as broadcast
from .imperative.distributed.collectives import gather as gather
from .imperative.distributed.collectives import reduce_scatter_sum as reduce_scatter_sum
from .imperative.distributed.collectives import reduce_sum as reduce_sum
from .imperative.distributed.collectives import remote_recv as remote_recv
from .imperative.distributed.collectives import remote_send as remote_send
from .imperative.distributed.collectives import scatter as scatter
from .imperative.distributed.data_parallel import average_gradients as average_gradients
from .imperative.distributed.data_parallel import broadcast_parameters as broadcast_parameters
from .imperative.distributed.launch import launch as launch
from .imperative.distributed.membership import Group as Group
from .imperative.distributed.membership import get_rank as get_rank
from .imperative.distributed.membership import get_world_size as get_world_size
from .imperative.distributed.membership import group_barrier as group_barrier
from .imperative.distributed.membership import init as init
from .imperative.distributed.membership import new_group as new_group
from .imperative.distributed.membership import shutdown as shutdown
from .imperative.engine.check_op import check_op as check_op
from .imperative.engine.profile import Profile as Profile
from .imperative.engine.profile import profile as profile
from .imperative.export.save import export as export
from .imperative.export.serving.model import ExportedModel as ExportedModel
from .imperative.export.serving.model import load_model as load_model
from .imperative.nn.averaged import AveragedModel as AveragedModel
from .imperative.nn.collection import EmbeddingCollection as EmbeddingCollection
from .imperative.nn.embedding import Embedding as Embedding
from .imperative.nn.embedding import EmbeddingBag as EmbeddingBag
from .imperative.nn.embedding_dict import EmbeddingDict as EmbeddingDict
from .imperative.nn.embedding_dict import Feature as Feature
from .imperative.nn.hash_ids import hash_ids as hash_ids
from .imperative.nn.prefetch import prefetch as prefetch
from .imperative.optim.clipping import clip_grad_norm_ as clip_grad_norm_
from .imperative.optim.combined import CombinedOptimizer as CombinedOptimizer
from .imperative.optim.optimizers import SparseAdagrad as SparseAdagrad
from .imperative.optim.optimizers import SparseAdam as SparseAdam
from .imperative.optim.optimizers import SparseFTRL as SparseFTRL
from .imperative.optim.optimizers import SparseRowwiseAdagrad as SparseRowwiseAdagrad
from .imperative.optim.optimizers import SparseSGD as SparseSGD
from .imperative.store import Store as Store
from .imperative.store import connect as connect
from .imperative.store import current_store as current_store
from .imperative.store import use_store as use_store
from .imperative.table import Table as Table
from .imperative.tracing.trace import trace as trace
from .ops.table.flat import last_update_profile as last_update_profile

_torch.serialization.add_safe_globals([*_older_modules.publish(vars())])
