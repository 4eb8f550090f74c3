import torch
from torch.profiler import ProfilerActivity, profile

from tests.cuda.devices import gpu_backend


def test_a_large_table_is_packed_without_a_second_copy():
    """Gemma 4 E4B's per-layer embeddings take 5.6 GB, and are loaded last."""
    backend, table = gpu_backend(), torch.randn(4000, 256, dtype=torch.bfloat16)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        (piece,) = backend.pack([table], torch.bfloat16).pieces
    usage = (max(0, event.self_cpu_memory_usage + event.self_device_memory_usage) for event in profiler.events())
    assert table.nbytes <= sum(usage) < 1.1 * table.nbytes
    assert torch.equal(piece.codes[:4000].cpu(), table)
