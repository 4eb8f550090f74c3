"""The trainer's drafters against the engine's, and its gradients against transformers'."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from specserve.config.engine import EngineConfig
from specserve.startup.drafter_choice import plan_named_drafter
from specserve.startup.model_plan import ModelPlan
from specserve.training.acceptance import model_of
from specserve.training.batch import ReplyBatch
from specserve.training.generation import Generator, Lengths
from specserve.training.prompts import GivenPrompts, Prompt
from specserve.training.replies import Reply
from specserve.training.sources import Source, source_of
from specserve.training.unrolling import unroll
from specserve_kernels.reference.autograd import AutogradBackend
from specserve_kernels.reference.norms import normalize
from tests.support.guesses import guesses_in_the_engine
from tests.support.heads import save_dflash, save_eagle3
from tests.support.mtp import save_with_mtp
from tests.support.shrunk import save_shrunk
from tests.support.tiny_models import VOCAB, save_tiny_model

CPU = torch.device("cpu")
HEADS = {
    "eagle3": partial(save_eagle3, taps=[3, 1], draft_vocab=VOCAB),
    "eagle 3.1 on the last layer": partial(
        save_eagle3, layout="speculators", taps=[0, 2, 4], family="qwen3", layers=2, fc_norm=True, norm_output=True
    ),
    "normed before": partial(
        save_eagle3, layout="speculators", taps=[1, 2], norm_before_residual=True, norm_before_fc=True
    ),
    "dflash, sliding": partial(save_dflash, target_layers=4, taps=[1, 3], window=9),
    "dflash, from the anchor": partial(
        save_dflash, target_layers=4, layout="speculators", taps=[3], sample_from_anchor=True
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("target"), num_hidden_layers=4, spread=0.1))


def trainable(target, **settings):
    config = EngineConfig(str(target), dtype="float32", **settings)
    plan = ModelPlan.for_target(config)
    source = source_of(plan_named_drafter(config, plan), plan.checkpoint)
    tensors = {name: one.float() if one.is_floating_point() else one for name, one in source.read().items()}
    return config, source, tensors


def logits_of(drafter, streams):
    decoder, cap = model_of(drafter).decoder, model_of(drafter).model_config.logit_cap
    logits = normalize(streams, decoder.final_norm) @ decoder.head.weight.parts[0].matrix.float().T
    logits = cap * torch.tanh(logits / cap) if cap else logits
    if decoder.head.tokens is None:
        return logits
    return torch.full((len(logits), VOCAB), -torch.inf).index_copy(1, decoder.head.tokens.long(), logits)


def as_reply(tokens, prompt_length, hidden):
    tops = torch.zeros(len(tokens) - prompt_length, 1)
    return Reply(torch.tensor(tokens), tops.int(), tops, hidden)


def check_against_the_engine(target, **settings):
    config, source, tensors = trainable(target, **settings)
    drafter = source.loader(tensors, AutogradBackend(CPU))()
    generator = Generator(config, source.hidden_layers, Lengths(100, 2, 4), GivenPrompts([]))
    guesses = guesses_in_the_engine(target, **settings)
    assert source.kind == "dflash" or {len(drafted) for (_, drafted), _ in guesses} >= {0, 1, 2}
    for (committed, drafted), expected in guesses[::2]:
        tokens = [*committed, *drafted, *[5] * len(expected)]
        ((_, computed),) = generator.answer([(0, Prompt(tokens))], lambda: False)
        # Another reply lies before it in the batch, and other roots beside its own.
        other = as_reply(tokens[::-1], 7, computed.hidden[: len(tokens) - 1].flip(0))
        batch = ReplyBatch([other, as_reply(tokens, 12, computed.hidden[: len(tokens) - 1])], CPU)
        root, roots = len(tokens) - 1 + len(committed) - 1, batch.roots
        at_depth, found = unroll(drafter, batch, roots), []
        for depth in range(len(drafted) + len(expected)):
            found.append(at_depth(depth, roots)[roots == root])
            roots = roots[(batch.num_later[roots] > depth) & ((roots == root) | (roots % 3 > 0))]
        # The hidden states are stored in BF16.
        torch.testing.assert_close(logits_of(drafter, torch.cat(found[len(drafted) :])), expected, atol=0.06, rtol=0)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_gives_the_engines_logits_at_every_depth(target, tmp_path, name):
    check_against_the_engine(target, spec_method="draft_model", spec_model=HEADS[name](tmp_path))


@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek-v3"])
def test_an_mtp_layer_gives_the_engines_logits_at_every_depth(tmp_path, name):
    check_against_the_engine(str(save_with_mtp(tmp_path, name)), spec_method="mtp")


@pytest.mark.parametrize("name", ["llama", "deepseek-v3", "gemma4-small", "gemma4-moe", "gpt-oss", "phi4-mini"])
def test_a_draft_models_gradients_are_those_of_transformers(target, tmp_path, name):
    folder = save_tiny_model(tmp_path) if name == "llama" else save_shrunk(tmp_path, name)
    _, source, tensors = trainable(target, spec_model=str(folder))
    names = Source.trainable(source, tensors)
    for one in names:
        tensors[one].requires_grad_()
    torch.manual_seed(0)
    texts = [torch.randint(3, 290, (length,)) for length in (60, 23)]
    batch = ReplyBatch([as_reply(text.tolist(), 4, torch.empty(len(text) - 1, 0)) for text in texts], CPU)
    drafter = source.loader(tensors, AutogradBackend(CPU))()
    logits = logits_of(drafter, unroll(drafter, batch, batch.roots)(0, batch.roots))
    torch.nn.functional.cross_entropy(logits, batch.next_tokens[batch.roots], reduction="sum").backward()

    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for text in texts:
        torch.nn.functional.cross_entropy(reference(text[None]).logits[0, 4:-1], text[5:], reduction="sum").backward()
    theirs = {one.replace("language_model.", ""): value.grad for one, value in reference.named_parameters()}
    compared = [one for one in names if theirs.get(one.replace("language_model.", "")) is not None]
    assert len(compared) > 0.8 * len(names) > 8
    for one in compared:
        expected = theirs[one.replace("language_model.", "")]
        torch.testing.assert_close(
            tensors[one].grad, expected, atol=2e-3 * float(expected.abs().max()), rtol=0, msg=one
        )
