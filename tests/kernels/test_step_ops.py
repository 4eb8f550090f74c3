import ctypes

from specserve_kernels import records
from specserve_kernels.cpu import abi
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.cpu.library import library_path
from tests.kernels.rounds import check_rounds

RECORDS = (
    "Request",
    "Step",
    "Entry",
    "Offer",
    "Tree",
    "Node",
    "Span",
    "Output",
    "Choice",
    "Score",
    "Result",
    "Sampled",
)


def test_random_rounds_match_the_reference():
    seen = check_rounds(CpuBackend(1), range(200))
    assert min(seen.values()) >= 10, seen


def test_python_and_the_header_agree_on_the_size_of_every_struct():
    sizes = {name: getattr(records, name.upper()).itemsize for name in RECORDS} | {
        "BatchHeader": records.BATCH.itemsize
    }
    for name, struct in vars(abi).items():
        if isinstance(struct, type) and ctypes.Structure in struct.__bases__:
            sizes[name] = ctypes.sizeof(struct)
    size_of = ctypes.CDLL(str(library_path())).specserve_size_of
    assert {name: size_of(name.encode()) for name in sizes} == sizes
