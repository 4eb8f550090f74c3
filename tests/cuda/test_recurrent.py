import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from specserve.bench.null_device import NullDevice
from specserve.kernel_checks.harness import Harness
from specserve.kernel_checks.recurrent import _Piece, _Sequence, recurrent_check
from specserve_kernels.cuda.backend import CudaBackend
from specserve_kernels.cuda.device_code import gated_delta_jobs as jobs_code
from specserve_kernels.errors import KernelError
from specserve_kernels.persistent_batch import Capacity
from specserve_kernels.recurrent_ops import StateSpec
from tests import ON_GPU
from tests.cuda.devices import gpu_backend
from tests.cuda.recurrent_layers import PUBLISHED, Layers
from tests.support.engines import Rig, WrongFirstAtEveryDepth, visible
from tests.support.shrunk import save_shrunk

ONE_HEAD = StateSpec(1, 1, 16, 16, 4)
# The heads, their type, the depth of a tree, and the length of the sequence.
SHAPES = {
    "grouped": (StateSpec(2, 4, 16, 16, 4), torch.bfloat16, 5, 24),
    "trees across chunks, and the widest convolution": (StateSpec(1, 1, 16, 16, 8), torch.float32, 64, 100),
    "no convolution and no drafts": (StateSpec(1, 1, 32, 16, 1), torch.float16, 0, 20),
}


def harness(max_depth, backend=None):
    capacity = Capacity(4, 1024, 256, vocab=1, block_size=16, max_blocks=64, max_depth=max_depth)
    return Harness(
        backend or gpu_backend(), capacity, gpu_backend(use_graphs=False) if ON_GPU and not backend else None
    )


@pytest.mark.parametrize(("spec", "dtype", "max_depth", "length"), SHAPES.values(), ids=SHAPES)
@pytest.mark.slow
def test_gated_delta_matches_the_plain_recurrence_and_keeps_its_bits(spec, dtype, max_depth, length):
    for seed in range(8 if ON_GPU else 1):
        assert recurrent_check(spec, dtype, 300 if ON_GPU else length, seed).run(harness(max_depth)) < 0.5


@pytest.mark.skipif(not ON_GPU, reason="it is too large to interpret")
@pytest.mark.parametrize("max_depth", [0, 32, 64])
def test_the_published_heads_keep_their_bits(max_depth):
    assert recurrent_check(PUBLISHED, torch.bfloat16, 600).run(harness(max_depth)) < 0.5


@pytest.mark.parametrize(
    "spec", [StateSpec(1, 5, 256, 32, 2), StateSpec(1, 1, 64, 256, 3), StateSpec(1, 3, 128, 128, 4)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.008)])
def test_wide_heads_go_on_from_a_stored_state(spec, dtype, tolerance):
    layers = Layers(gpu_backend(), spec, dtype)
    rows = layers.random_rows(19)
    assert layers.error(rows, torch.cat([layers.run(rows[:17]), layers.run(rows[17:], 17)])) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.008)])
def test_a_repeated_key_that_is_never_forgotten_stays_accurate(dtype, tolerance):
    """This is the triangular solve's hardest case: every entry below the diagonal is nearly 1."""
    layers = Layers(gpu_backend(), ONE_HEAD, dtype)
    rows = layers.random_rows(40)
    rows[:, : 2 * ONE_HEAD.key_dim], rows[:, -2] = rows[0, ONE_HEAD.key_dim : 2 * ONE_HEAD.key_dim].repeat(2), 6
    assert layers.error(rows, layers.run(rows)) < tolerance


@pytest.mark.parametrize("factor", [1e-3, 1e5])
def test_bf16_values_far_from_one_fit_the_fp16_products(factor):
    layers = Layers(gpu_backend(), ONE_HEAD, torch.bfloat16)
    rows = layers.random_rows(20)
    rows[:, 2 * ONE_HEAD.key_dim : ONE_HEAD.conv_channels] *= factor
    assert layers.error(rows, layers.run(rows)) < 0.008


def test_a_full_tree_may_follow_a_prompt_in_the_same_span():
    """The base then lags furthest, so the ring is full. The right path starts at the last branch."""
    tester = harness(8)
    sequence = _Sequence(tester, ONE_HEAD, torch.bfloat16, 48)
    run = tester.capture(sequence.step, sequence.batch.tokens).recorded
    sequence.begin(0, 48)
    _, expected = sequence.run([_Piece(0, 0, 48)], run)
    nodes = [(0, False), (1, False), (0, False), (0, True), (4, False), (4, True), (6, True), (7, True)]
    sequence.begin(0, 40)
    for piece in _Piece(0, 0, 40, nodes), _Piece(0, 44, 4):
        positions, actual = sequence.run([piece], run)
        assert torch.equal(actual, expected[positions])


@pytest.mark.skipif(ON_GPU, reason="a GPU chooses the order itself")
def test_the_order_of_the_programs_changes_no_bit(monkeypatch):
    def outputs_and_slots():
        layers = Layers(gpu_backend(), StateSpec(1, 2, 16, 128, 4), torch.bfloat16)
        rows = layers.random_rows(64)  # the second step reads the ring, and wraps around it
        return layers.run(rows[:20]), layers.run(rows[20:], 20), layers.cache.data

    def start_from_the_last(self, *indices):
        self.grid_idx = tuple(size - 1 - index for size, index in zip(self.grid_dim, indices, strict=True))

    expected = outputs_and_slots()
    monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", start_from_the_last)
    assert all(map(torch.equal, outputs_and_slots(), expected))


def test_later_layers_take_three_launches_and_the_first_layers_jobs():
    one, several = (Layers(gpu_backend(), ONE_HEAD, torch.bfloat16, count) for count in (1, 3))
    rows = one.random_rows(36)
    for start, end in (0, 18), (18, 35), (35, 36):
        assert torch.equal(one.run(rows[start:end], start), several.run(rows[start:end], start))
    counts = [len(layers.backend.gpu.list_launches(layers.step)) for layers in (one, several)]
    assert counts[1] - counts[0] == 2 * 3


@pytest.mark.parametrize("byte", [0, 0x7F, 0xFF])
def test_a_pass_that_is_only_timed_may_start_anywhere_and_stays_in_its_slot(byte):
    layers = Layers(gpu_backend(), ONE_HEAD, torch.bfloat16)
    layers.cache.data.fill_(byte)
    layers.run(layers.random_rows(3), 1000)
    (jobs,) = layers.backend.recurrent_ops._jobs[layers.batch].values()
    assert 1 <= jobs.counts[jobs_code.NUM_JOBS.value] <= 3
    assert (layers.cache.data[1] == byte).all()


def test_inputs_of_another_type_than_the_ring_are_refused():
    layers = Layers(gpu_backend(), ONE_HEAD, torch.bfloat16)
    layers.inputs = layers.backend.activations(layers.batch.tokens, layers.inputs.width)
    with pytest.raises(ValueError, match="its cache is for"):
        layers.step()


def test_the_null_device_counts_the_launches():
    gpu = NullDevice.like_an_h100()
    layers = Layers(CudaBackend(gpu), PUBLISHED, torch.bfloat16, 2)
    before = gpu.calls["launches"]
    layers.step()
    assert gpu.calls["launches"] - before == 2 + 1 + 2 * 3 + 1  # the layout, the jobs, the layers, the moves


def _leave_accepted_nodes(backend):
    backend.recurrent_ops.move_accepted = lambda batch, cache: None


def _never_restore_the_state(backend):
    launch = backend.gpu.launch

    def faulty_launch(kernel, grid, *arguments, **constants):
        if kernel.__name__ == "scan_chunks":
            flags = arguments[kernel.arg_names.index("jobs")][:, jobs_code.JOB_FLAGS.value]
            backend.gpu.run(lambda: flags.bitwise_and_(~jobs_code.RESTORES.value))
        launch(kernel, grid, *arguments, **constants)

    backend.gpu.launch = faulty_launch


@pytest.mark.slow
@pytest.mark.parametrize("plant", [_leave_accepted_nodes, _never_restore_the_state])
def test_the_check_finds_a_planted_fault(plant):
    backend = gpu_backend()
    plant(backend)
    with pytest.raises(KernelError, match="bits change"):
        recurrent_check(ONE_HEAD, torch.bfloat16, 40).run(harness(8, backend))


@pytest.mark.usefixtures("untimed_start")
@pytest.mark.slow
def test_a_hybrid_models_reply_keeps_its_bits_with_graphs_trees_and_a_snapshot(tmp_path):
    model = save_shrunk(tmp_path, "qwen3.5", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    settings = {"max_model_len": 64, "max_num_seqs": 2, "kv_cache_memory_bytes": 1 << 20, "block_size": 8}
    plain = Rig(model, gpu_backend(use_graphs=False), spec_method="none", max_num_batched_tokens=32, **settings)
    prompt, reply = [*range(20, 49)], {"max_tokens": 6, "logprobs": 1, "ignore_eos": True}
    expected, second = plain.one(prompt, **reply), WrongFirstAtEveryDepth()
    second.script, cap = expected.tokens, {"num_speculative_tokens": 7}
    fast = Rig(model, gpu_backend(), [second], speculative_config=cap, max_num_batched_tokens=16, **settings)
    moved = fast.with_free_tokens().count_moves()
    for _ in range(2):
        assert visible(fast.one(prompt, **reply)) == visible(expected)
    assert moved
    assert fast.stats().cached_prompt_tokens
