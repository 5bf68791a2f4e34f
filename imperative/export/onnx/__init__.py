"""`export(format="onnx")`. Only that call imports these modules, since they need the extra."""
