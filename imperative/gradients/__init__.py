"""How torch's tools reach the gradients that tables have recorded."""
