"""A fault in any op must fail a check."""

import json
import re

import pytest
import torch

from specserve.config.engine import EngineConfig
from specserve.distributed.tp_group import TPGroup
from specserve.doctor.random_model import ConfigOnly, load_random, some_layers
from specserve.kernel_checks import suites
from specserve.kernel_checks.harness import Harness
from specserve.startup.model_plan import ModelPlan
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.errors import KernelError
from specserve_kernels.ops import Backend
from specserve_kernels.step_ops import StepOps
from tests.support.families import save_family
from tests.support.faults import plant, slightly_large
from tests.support.shrunk import CONFIGS, save_shrunk, shrunk_config


def run_checks(prefix):
    checks = [check for check in suites.cpu_library_checks() if check.name.startswith(prefix)]
    suites.run_all(checks, Harness(CpuBackend(1), suites.SMALL_CAPACITY))


def bump(table, field):
    table.column(field).add_(1)


def bump_choices(logits, batch, *others):
    bump(batch.choices, "token")


def halve_shares(batch, *others):
    batch.state.nodes.on_host["share"] /= 2


def drop_nodes(batch):
    batch.spans.column("num_nodes").clamp_(max=1)


# For each op: the checks that must notice, and what goes wrong.
FAULTS = {
    "embed": ("embedding", lambda table, tokens, out, *_: out.live[-1:, -1].add_(0.01)),
    "select": ("select", lambda x, rows, out: out.live.copy_(x.live)),
    "place": ("place", lambda x, out, *_: out.live.mul_(1.001)),
    "linear": ("matmul", lambda x, weight, out, *_: out.live[:, -1].zero_()),
    "activate": ("activate", lambda x, activation, out, *_: out.live.mul_(1.001)),
    "scatter_pairs": ("scattering", lambda x, routes, columns, out: out.live.mul_(1.001)),
    "route": ("MoE", lambda logits, routes, *_: routes.shares.mul_(1.001)),
    "expert_linear": ("MoE", lambda x, weights, routes, out, *_: slightly_large(x, weights, out)),
    "mix": ("MoE", lambda x, routes, out, *_: out.live.mul_(1.001)),
    "rope_and_cache": ("rope", lambda qkv, *_: qkv.live[:, 3].neg_()),
    "attention": ("rope", lambda qkv, metadata, cache, out, *_: out.live.mul_(1.001)),
    "copy_slots": ("rope", lambda cache, sources, targets: cache.data.neg_()),
    "weigh_keys": ("key weights", lambda qkv, metadata, cache, totals: totals[:, 5].zero_()),
    "sample": ("sampler", bump_choices),
    "score": ("sampler", lambda logits, batch: bump(batch.scores, "rank")),
    "start_trees": ("step ops", lambda state: state.trees.column("max_depth").clamp_(max=1)),
    "propose_lookup": ("step ops", lambda state, lookup: bump(state.nodes, "cell")),
    "start_drafter_pass": ("step ops", lambda batch, *_: batch.spans.column("num_outputs").zero_()),
    "add_guesses": ("step ops", halve_shares),
    "choose_for_drafter": ("step ops", drop_nodes),
    "choose_for_target": ("step ops", drop_nodes),
    "lay_out": ("step ops", lambda batch: batch.ancestors.zero_()),
    "next_outputs": ("step ops", lambda batch, outputs: outputs.values.add_(1)),
    "accept": ("step ops", lambda batch: bump(batch.state.sampled, "token")),
}


def test_every_op_has_a_planted_fault():
    """So a new op cannot come without a check."""
    no_kernels = {"pack", "stack", "kv_cache", "kv_views", "capture"}
    assert set(FAULTS) == (Backend.__abstractmethods__ | StepOps.__abstractmethods__) - no_kernels


@pytest.mark.parametrize("op", FAULTS)
def test_a_wrong_op_is_caught(op, monkeypatch):
    prefix, spoil = FAULTS[op]
    plant(monkeypatch, op, spoil)
    with pytest.raises(KernelError, match=f"^{prefix}"):
        run_checks(prefix)


@pytest.mark.parametrize(
    ("family", "ranks", "quantization"),
    [("deepseek", 2, None), ("mixtral", 4, "rtn"), ("gemma4-small", 1, None), ("gpt-oss", 2, None)],
)
def test_a_ranks_matrices_are_all_checked_in_their_own_shapes(family, ranks, quantization, tmp_path, monkeypatch):
    folder = (save_shrunk if family in CONFIGS else save_family)(tmp_path, family)
    config = EngineConfig(str(folder), quantization=quantization, tensor_parallel_size=ranks)
    plan, backend, shapes, pack = ModelPlan.for_target(config), CpuBackend(1), set(), CpuBackend.pack

    def noting(self, *arguments, **keywords):
        weight = pack(self, *arguments, **keywords)
        shapes.add((weight.inputs, weight.outputs, weight.gated, weight.nbytes))
        return weight

    monkeypatch.setattr(CpuBackend, "pack", noting)
    plan.checkpoint.load_weights(backend, plan.precision, tp_group=TPGroup(0, ranks))
    loaded = shapes.copy()
    shapes.clear()
    checks = [
        check for check in plan.shapes.all_checks(has_fast_fp32=True) if re.search("matmul|embedding", check.name)
    ]
    suites.run_all(checks, Harness(backend, suites.SMALL_CAPACITY))
    assert shapes == loaded


def flip_a_bit(rows, row):
    rows.data.view(torch.int32)[row, 0] ^= 1


@pytest.mark.parametrize("count", [1, 7, 12, 32])
def test_a_tile_that_changes_one_bit_is_caught(count, monkeypatch):
    plant(monkeypatch, "linear", lambda x, weight, out, *_: len(out.index) == count and flip_a_bit(out, count - 1))
    with pytest.raises(KernelError, match=f"bits change in a step of {count} tokens"):
        run_checks("matmul")


def test_a_write_past_the_last_token_is_caught(monkeypatch):
    plant(monkeypatch, "linear", lambda x, weight, out, *_: out.data[len(out.index) :][:1].zero_())
    with pytest.raises(KernelError, match="writes past the last token"):
        run_checks("matmul")


@pytest.mark.parametrize(
    ("is_hit", "message"),
    [
        (lambda batch: batch.header.on_host["num_spans"][0] == 9, "a decoded token's bits change"),
        (lambda batch: batch.branch_depths[len(batch.tokens) - 1] > 0, "as a node of a draft tree"),
    ],
)
def test_attention_whose_bits_depend_on_the_batch_is_caught(is_hit, message, monkeypatch):
    def spoil(qkv, metadata, cache, out, *_):
        if is_hit(metadata.batch):
            flip_a_bit(out, len(out.index) - 1)

    plant(monkeypatch, "attention", spoil)
    with pytest.raises(KernelError, match=message):
        run_checks("rope")


@pytest.mark.parametrize(
    ("field", "neutral"),
    [
        *(("top_k", 0), ("top_p", 1), ("min_p", 0), ("temperature", 0), ("key", 0)),
        *(("repetition_penalty", 1), ("frequency_penalty", 0), ("presence_penalty", 0)),
        *(("num_biases", 0), ("num_early_banned", 0)),
    ],
)
def test_a_sampler_that_ignores_a_parameter_is_caught(field, neutral, monkeypatch):
    backend = CpuBackend(1)
    sample = type(backend.step_ops).sample

    def ignoring(self, logits, batch, *others):
        self._submit(lambda: batch.state.requests.on_host[field].fill(neutral))
        sample(self, logits, batch, *others)

    monkeypatch.setattr(type(backend.step_ops), "sample", ignoring)
    with pytest.raises(KernelError, match="torch"):
        run_checks("sampler and logprobs")


@pytest.mark.parametrize("name", CONFIGS)
def test_the_doctor_builds_random_layers_of_each_kind_from_a_config_alone(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(shrunk_config(name)))
    config = EngineConfig(str(tmp_path), quantization="int8")
    shapes = ModelPlan.for_checkpoint(checkpoint := ConfigOnly(config), config).shapes
    model = load_random(checkpoint, shapes, some_layers(shapes.config, most_parameters=0), CpuBackend(1))
    assert len(model.decoder.layers) == len({(layer.mixer, layer.feed_forward) for layer in shapes.config.layers})
