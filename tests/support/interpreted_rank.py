"""A rank whose GPU is Triton's interpreter."""

from tests.support.gpu import open_device
from tests.support.interpreter import quicken
from tokenmill.backends.torch import availability, device
from tokenmill.engine.child import run_as_child
from tokenmill.engine.parallel.__main__ import main

if __name__ == "__main__":
    availability.count_gpus, availability.why_unavailable, device.Device = lambda: 1, lambda: None, open_device
    quicken(setattr)
    run_as_child(main)
