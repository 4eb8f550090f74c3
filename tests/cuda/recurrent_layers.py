import torch

from specserve_kernels.batch import Batch, Span
from specserve_kernels.checking import relative_error
from specserve_kernels.ops import Norm
from specserve_kernels.persistent_batch import Capacity, PersistentBatch
from specserve_kernels.recurrent_ops import DeltaWeights, StateSpec
from specserve_kernels.reference.recurrent import delta_rule
from specserve_kernels.sampling import SamplingRule

PUBLISHED = StateSpec(16, 48, 128, 128, 4)  # Qwen3.5-27B


class Layers:
    """Recurrent layers that share their weights and their buffers."""

    def __init__(self, backend, spec, dtype, count=1, max_depth=2):
        self.backend, self.spec, generator = backend, spec, torch.Generator().manual_seed(0)
        self.host_tensors = [
            torch.randn(spec.conv_width, spec.conv_channels, generator=generator) / 2,
            torch.logspace(-3, 1, spec.value_heads),
            torch.zeros(spec.value_heads),
            torch.ones(spec.value_dim),
        ]
        self.weights = self.weights_on(backend.device)
        capacity = Capacity(16, 1024, 64, vocab=1, block_size=16, max_blocks=64, max_depth=max_depth)
        self.batch = Batch(PersistentBatch(backend, capacity), capacity.max_num_tokens)
        self.inputs = backend.activations(self.batch.tokens, sum(spec.input_widths), dtype)
        self.out = backend.activations(self.batch.tokens, spec.output_width, dtype)
        self.cache = backend.recurrent_ops.state_cache(spec, dtype, capacity.max_depth, 2, count)
        self.batch.state.add_request(0, (), 0, SamplingRule(prompt_length=1))
        self.batch.state.flush()

    def weights_on(self, device):
        *others, norm = (tensor.to(device) for tensor in self.host_tensors)
        return DeltaWeights(*others, Norm(norm, 1e-6))

    def step(self):
        self.backend.step_ops.lay_out(self.batch)
        for layer in range(self.cache.data.shape[1]):
            self.backend.recurrent_ops.gated_delta(self.inputs, self.weights, self.batch, self.cache, layer, self.out)
        self.backend.recurrent_ops.move_accepted(self.batch, self.cache)

    def run(self, rows, start=0):
        self.batch.load([Span(0, start, len(rows))])
        self.inputs.data[: len(rows)] = rows.to(self.inputs.data)
        self.step()
        return self.out.data[: len(rows)].to("cpu", copy=True)

    def random_rows(self, count):
        return torch.randn(count, self.inputs.width, generator=torch.Generator().manual_seed(1))

    def error(self, rows, actual):
        spec = self.spec
        rows = torch.cat([rows.new_zeros(spec.conv_width - 1, rows.shape[1]), rows.to(actual.dtype).float()])
        outputs = delta_rule(
            rows, torch.zeros(spec.value_heads, spec.key_dim, spec.value_dim), self.weights_on("cpu"), spec
        )
        return relative_error(actual, torch.stack([output for output, _ in outputs]))
