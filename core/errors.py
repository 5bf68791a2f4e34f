"""Every exception that Sparseloom raises. Servers use this file, so it does not import torch."""


class SparseloomError(Exception):
    """The base of all Sparseloom errors."""


class InvalidArgumentError(SparseloomError, ValueError):
    """An argument was refused, and nothing was changed."""


class OutOfMemoryError(SparseloomError, MemoryError):
    """Memory ran out. The table involved is unchanged and still usable."""


class MissingRuleError(SparseloomError):
    """An op's trait lacks a rule that was needed and could not be derived."""


class OpCheckError(SparseloomError):
    """`check_op` found that an op's rules disagree with each other."""


class TraceError(SparseloomError):
    """A function cannot be turned into a graph that gives the eager result."""


class SizeGuardError(InvalidArgumentError):
    """A graph was called with sizes for which it was not traced."""


class GraphFileError(InvalidArgumentError):
    """A graph cannot be saved, or a file cannot be loaded as one in this process."""


class CommitError(SparseloomError):
    """A synchronous step was refused or discarded."""


class PeerLostError(SparseloomError):
    """A rank or server that an operation needs has died or left."""


class WaitTimeoutError(PeerLostError, TimeoutError):
    """A rank or server still lives, but did not do its part within the timeout."""


class GradientError(CommitError, InvalidArgumentError):
    """A gradient is NaN, infinite or too large, so no row was changed."""


class CommitPeerLostError(CommitError, PeerLostError):
    """A step was discarded because a rank or a shard was lost."""


class CommitTimeoutError(CommitError, WaitTimeoutError):
    """A step was discarded because a rank did not contribute in time."""


class CommitOutOfMemoryError(CommitError, OutOfMemoryError):
    """A step was discarded because a rank or a shard ran out of memory."""


class CollectiveMismatchError(SparseloomError):
    """Ranks disagree about a collective's op, shape or dtype."""


class AuthenticationError(SparseloomError):
    """A server refused the token or needs one, or only one end encrypts."""


class CheckpointError(SparseloomError):
    """A checkpoint is missing, damaged or does not fit the model."""


class DiskError(SparseloomError, OSError):
    """A table's disk is full or failing, or its file is damaged. No row was changed."""


class DeviceError(SparseloomError):
    """CUDA is not available, or its driver reported a failure."""


def as_commit_error(cause: BaseException) -> CommitError:
    """Wrap the failure of a step, so that handlers for timeouts and the like still catch it."""
    if isinstance(cause, CommitError):
        return cause
    message = (
        str(cause) if isinstance(cause, SparseloomError) else f"{type(cause).__name__}: {cause}"
    )
    for kind, as_commit in (
        (WaitTimeoutError, CommitTimeoutError),
        (PeerLostError, CommitPeerLostError),
        (MemoryError, CommitOutOfMemoryError),
    ):
        if isinstance(cause, kind):
            return as_commit(message)
    return CommitError(message)
