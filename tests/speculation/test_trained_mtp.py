"""The wiring of an MTP layer, shown on one that has been trained: the engine accepts what torch says it will."""

import pytest
import torch

from tests.support import toy_language
from tests.support.engines import Rig
from tests.support.mtp import reference_logits, run_mtp

DEPTH, PROMPT_LENGTH, REPLY_LENGTH = 5, 18, 30

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, *toy_language.train(folder)


@torch.no_grad()
def test_the_language_needs_every_input_of_the_layer(trained):
    _, model, mtp = trained
    sentences = toy_language.sentences(32, torch.Generator().manual_seed(1))
    tokens, hidden = sentences[:, 1:-1], model.model(sentences[:, :-2], use_cache=False).last_hidden_state

    def score(outputs):
        return (model.lm_head(outputs).argmax(dim=-1) == sentences[:, 2:])[:, 4:].float().mean().item()

    projection = mtp.layers[0].eh_proj
    with projection.register_forward_pre_hook(lambda _, inputs: inputs[0].roll(projection.out_features, dims=-1)):
        faulty = {"swapped halves": score(run_mtp(mtp, tokens, hidden))}
    faulty["tokens not shifted"] = score(run_mtp(mtp, sentences[:, :-2], hidden))
    faulty["stale hidden state"] = score(run_mtp(mtp, tokens, hidden.roll(1, dims=1)))
    alone = run_mtp(mtp, tokens.reshape(-1, 1), hidden.flatten(0, 1)[:, None])
    faulty["no KV of its own"] = score(alone.view_as(hidden))
    right = score(run_mtp(mtp, tokens, hidden))
    print(f"right: {right:.3f}", *(f"{fault}: {share:.3f}" for fault, share in faulty.items()), sep="\n")
    assert right > 0.97
    assert max(faulty.values()) < 0.85


def accepted_in_torch(model, mtp, tokens, prompt_length):
    """For each depth. A round drafts a chain after the last committed token, and none for the reply's last token."""
    accepted, length = [0] * DEPTH, prompt_length + 1
    while length < len(tokens):
        depth = 0
        while depth < DEPTH and length + depth < len(tokens) - 1:
            guess = reference_logits(model, mtp, tokens[:length], tokens[length : length + depth]).argmax()
            if guess != tokens[length + depth]:
                break
            accepted[depth] += 1
            depth += 1
        length += depth + 1
    return accepted


def accepted_in_the_engine(rig, sentence, prompt_length):
    before = rig.stats().accepted
    reply = rig.one(sentence[:prompt_length], max_tokens=len(sentence) - prompt_length)
    assert reply.tokens == sentence[prompt_length:], "the model has learned the language"
    after = rig.stats().accepted
    return [after.get(("mtp", depth), 0) - before.get(("mtp", depth), 0) for depth in range(DEPTH)], reply.num_cached


def test_acceptance_is_what_torch_predicts_cold_and_after_a_prefix_hit(trained):
    folder, model, mtp = trained
    settings = {"spec_method": "mtp", "spec_tokens": DEPTH, "block_size": 8, "max_num_batched_tokens": 7}
    exact, rounded = Rig(folder, speculative_config={"quantization": "none"}, **settings), Rig(folder, **settings)
    totals = torch.zeros(5, DEPTH, dtype=torch.int64)
    for sentence in toy_language.sentences(4, torch.Generator().manual_seed(2)).tolist():
        expected = accepted_in_torch(model, mtp, sentence, PROMPT_LENGTH)
        exact.engine.reset_prefix_cache()
        cold, cached_cold = accepted_in_the_engine(exact, sentence, PROMPT_LENGTH)
        warm, cached_warm = accepted_in_the_engine(exact, sentence, PROMPT_LENGTH)
        exact.cold(sentence[:PROMPT_LENGTH], max_tokens=1)  # this leaves hidden states, and none of the layer's KV
        unread, cached_unread = accepted_in_the_engine(exact, sentence, PROMPT_LENGTH)
        assert [cold, warm, unread] == [expected] * 3
        assert (cached_cold, cached_warm, cached_unread) == (0, 16, 16)
        in_8_bits, _ = accepted_in_the_engine(rounded, sentence, PROMPT_LENGTH)
        totals += torch.tensor([expected, cold, warm, unread, in_8_bits])
    print("accepted at each depth: in torch, cold, after either hit, with 8-bit weights", totals, sep="\n")
    assert totals[0, 0] >= 4 * REPLY_LENGTH // (DEPTH + 1)
    assert totals[-1].sum() >= 0.95 * totals[0].sum()
