"""A further rank on the interpreter."""

from specserve.startup import devices, rank_process
from tests.cuda.devices import gpu_backend

if __name__ == "__main__":
    devices.make_backend = lambda config, rank: gpu_backend()
    rank_process.main()
