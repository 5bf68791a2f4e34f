"""What torch's tracers may take for granted about symbolic sizes."""

from . import required

assume = required("torch:_check", "exporting to ONNX")
