"""The fixed values that flags and model descriptions may take."""

from enum import StrEnum


class ModelName(StrEnum):
    FM = "fm"
    DEEPFM = "deepfm"
    DLRM = "dlrm"
    DCN = "dcn"


class DeviceName(StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


class FileFormat(StrEnum):
    AUTO = "auto"
    CSV = "csv"
    CRITEO = "criteo"
    JSONL = "jsonl"
    LIBSVM = "libsvm"
    LIBFM = "libfm"
    LIBFFM = "libffm"

    @property
    def is_sparse(self) -> bool:
        return self in (FileFormat.LIBSVM, FileFormat.LIBFM, FileFormat.LIBFFM)


class DateOrder(StrEnum):
    DMY = "dmy"
    MDY = "mdy"
    YMD = "ymd"


DEFAULT_MODEL = ModelName.DEEPFM
DEFAULT_MAX_EPOCHS = 30
