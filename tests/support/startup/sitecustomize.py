"""Runs first in each Python that the tests start, and halves the cost of importing torch.

The other half is the garbage collector, which walks torch's objects again and again while they
are made, and once more at exit.
"""

import atexit
import gc
import sys

gc.set_threshold(100_000)


@atexit.register
def skip_the_last_collection():
    # triton, which comes with CUDA builds of torch, would print its frozen objects as leaks.
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()
