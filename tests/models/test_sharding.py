"""Which matrices are sharded by their inputs, and that the shards hold the weights that one rank would."""

import pytest
import torch

from specserve.checkpoint.scheme import Scheme, round_to_nearest
from specserve.distributed.tp_group import TPGroup
from specserve.models.checkpoint import Checkpoint
from specserve.models.precision import Precision
from specserve.models.sharding import can_shard_inputs
from specserve_kernels.reference.backend import ReferenceBackend
from tests.support.tiny_models import save_tiny_model

CASES = {  # the scheme, and whether two ranks can shard 64 and then 96 inputs
    "plain": (None, True, True),
    "int8": (Scheme(8), True, True),
    "fp8": (Scheme(8, is_float=True), True, True),
    "groups-of-16": (Scheme(4, 16, False), True, True),
    "groups-of-32": (Scheme(4, 32, False), True, False),
    "groups-of-64": (Scheme(4, 64, False), True, False),  # one group, and then a short last one
    "fp8-blocks": (Scheme(8, 32, is_float=True), False, False),
}


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    folder = tmp_path_factory.mktemp("biased")
    return str(save_tiny_model(folder, intermediate_size=96, num_hidden_layers=1, attention_bias=True, mlp_bias=True))


@pytest.mark.parametrize("case", CASES)
def test_the_shards_make_up_the_weights_of_one_rank(biased, case):
    scheme, *by_inputs = CASES[case]

    def load(rank, size):
        precision, tp_group = Precision(torch.float32, scheme), TPGroup(rank, size)
        (layer,) = Checkpoint(biased).load_weights(ReferenceBackend(), precision, tp_group=tp_group).layers
        return layer.mixer.output, layer.mlp.down

    for whole, first, second, is_by_inputs in zip(load(0, 1), load(0, 2), load(1, 2), by_inputs, strict=True):
        joined = torch.cat([first.parts[0].matrix, second.parts[0].matrix], dim=1 if is_by_inputs else 0)
        assert torch.equal(joined, whole.parts[0].matrix)
        assert torch.equal(torch.cat([shard.bias for shard in (first, second) if shard.bias is not None]), whole.bias)


@pytest.mark.parametrize("case", CASES)
def test_a_stored_matrix_is_sharded_like_one_that_is_rounded_at_load(case):
    scheme, *by_inputs = CASES[case]
    matrices = [torch.ones(4, inputs) for inputs in (64, 96)]
    stored = [round_to_nearest(matrix, scheme) if scheme else matrix for matrix in matrices]
    assert [can_shard_inputs(matrix, None, 2) for matrix in stored] == by_inputs
