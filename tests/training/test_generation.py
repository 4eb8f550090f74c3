"""The prompts that the target answers, and what is kept of its replies."""

import json
from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM

from specserve import ConfigError, TrainingError
from specserve.config.engine import EngineConfig
from specserve.models.checkpoint import Checkpoint
from specserve.training import generation
from specserve.training.generation import Generator, Lengths
from specserve.training.prompts import GivenPrompts, OwnPrompts, Prompt
from specserve.training.replies import join_replies, split_replies
from tests.support.overlapping import OverlappingBackend
from tests.support.tiny_models import edit_json, linked_copy
from tests.support.traffic import chat_record, write_traffic


def texts_of(source, model, max_length=100):
    checkpoint = Checkpoint(str(model))
    prompts = GivenPrompts.read(str(source), checkpoint, max_length, 0, 10)
    return {checkpoint.tokenizer.decode(prompt.tokens): prompt.temperature for prompt in prompts.all}


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("num_steps", [25, 10_000])
def test_replies_keep_the_targets_states_and_distributions(learnable, monkeypatch, overlaps, num_steps):
    """With shared prefixes, with too few blocks for all requests, and when time runs out in the middle."""
    if overlaps:
        monkeypatch.setattr("specserve.startup.start.make_backend", lambda config: OverlappingBackend())
    config = EngineConfig(str(learnable), dtype="float32", kv_cache_memory_bytes=160 * 1792)
    prompts = [Prompt([*range(30, 50), *range(60, 61 + number)], 0.8) for number in range(9)]
    generator, steps = Generator(config, [0, 2, 4], Lengths(40, 24, 6), GivenPrompts(prompts)), count()
    replies = [reply for _, reply in generator.answer(enumerate(prompts), lambda: next(steps) > num_steps)]
    assert generator._engine.stats().preemptions and generator._engine.is_idle
    assert len(replies) == 9 if num_steps > 25 else any(reply.num_generated < 24 for reply in replies)

    reference, last = AutoModelForCausalLM.from_pretrained(learnable, dtype=torch.float32), []
    reference.model.layers[-1].register_forward_hook(lambda module, inputs, output: last.append(output))
    for reply in split_replies(join_replies(replies)):
        with torch.no_grad():
            result = reference(reply.tokens[None, :-1].long(), output_hidden_states=True)
        states = torch.cat([result.hidden_states[0], result.hidden_states[2], last[-1]], dim=2)[0]
        torch.testing.assert_close(reply.hidden.float(), states, atol=1e-4, rtol=0.005)
        top = result.logits[0, reply.prompt_length - 1 :].log_softmax(dim=1).gather(1, reply.top_tokens.long())
        torch.testing.assert_close(reply.top_logprobs.float(), top, atol=0.1, rtol=0)


def test_a_preempted_reply_is_kept_only_once_its_states_are_back(learnable):
    config = EngineConfig(str(learnable), dtype="float32", kv_cache_memory_bytes=160 * 1792, max_num_batched_tokens=16)
    prompts = [Prompt([*range(30 + number, 51 + number)], 0.8) for number in range(6)]
    generator = Generator(config, [0, 2, 4], Lengths(30, 50, 6), GivenPrompts(prompts))
    whole = {prompt.tokens[0]: reply for prompt, reply in generator.answer(enumerate(prompts), lambda: False)}
    assert generator._engine.stats().preemptions
    for num_steps in range(20, 100, 3):
        generator._engine.reset_prefix_cache()
        is_late = iter([False] * num_steps + [True])
        for prompt, reply in generator.answer(enumerate(prompts), is_late.__next__):
            assert torch.equal(reply.hidden, whole[prompt.tokens[0]].hidden[: len(reply.hidden)])


def test_without_data_the_model_writes_requests_in_its_own_chat_format(learnable):
    checkpoint = Checkpoint(str(learnable))
    own = OwnPrompts(checkpoint, 96, seed=0)
    generator = Generator(EngineConfig(str(learnable)), [], Lengths(96, 8, 8), own)
    answered = generator.answer(((number, own.for_training(number)) for number in range(12)), lambda: False)
    texts = {checkpoint.tokenizer.decode(prompt.tokens) for prompt, _ in answered}
    assert len(texts) >= 10
    assert all(text.startswith("<s>user: ") and text.endswith("</s><s>assistant:") for text in texts)


def test_a_model_without_a_chat_template_continues_plain_text(learnable, tmp_path):
    base = linked_copy(learnable, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    (tmp_path / "lines.txt").write_text("red green\nblue pink\n")
    assert set(texts_of(tmp_path / "lines.txt", base)) == {"red green", "blue pink"}
    assert all(OwnPrompts(Checkpoint(str(base)), 96, 0).for_training(number).tokens for number in range(20))


def test_a_model_that_never_answers_is_an_error(learnable, tmp_path, monkeypatch):
    mute = linked_copy(learnable, tmp_path / "mute")
    edit_json(mute / "generation_config.json", eos_token_id=list(range(300)))
    monkeypatch.setattr(generation, "_MOST_EMPTY_REPLIES", 20)
    generator = Generator(EngineConfig(str(mute)), [], Lengths(20, 8, 4), GivenPrompts([]))
    with pytest.raises(TrainingError, match="ends every reply at once"):
        list(generator.answer(((number, Prompt([5, 6])) for number in count()), lambda: True))


def test_each_form_of_data_gives_prompts_without_their_answers(learnable, tmp_path):
    question, answer = {"role": "user", "content": "red"}, {"role": "assistant", "content": "green"}
    records = [
        {"Prompt": "fox", "completion": "dog"},
        {"text": "fox"},
        {"messages": [question, answer, question, answer]},
        {"conversations": [{"from": "human", "value": "blue"}], "chat_template_kwargs": {"speaker": "bot"}},
        {"messages": [answer]},
    ]
    (tmp_path / "data.JSONL").write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, records))).encode())
    assert set(texts_of(tmp_path / "data.JSONL", learnable)) == {
        "<s>user: fox</s><s>assistant:",
        "<s>user: red</s><s>assistant: green</s><s>user: red</s><s>assistant:",
        "<s>user: blue</s><s>bot:",
    }


def test_traffic_keeps_its_temperatures_and_its_raw_prompts(learnable, tmp_path):
    raw = {"version": 1, "request": {"prompt": "the quick", "temperature": 0.0}, "reply": {"content": " fox"}}
    folder = write_traffic(tmp_path / "traffic", [chat_record("red", "green"), raw])
    assert texts_of(folder, learnable) == {"<s>user: red</s><s>assistant:": 0.5, "the quick": 0.0}


def test_a_long_prompt_keeps_its_start_and_its_end(learnable, tmp_path):
    (tmp_path / "long.txt").write_text(f"red{' fox' * 500} blue\ngreen\n")
    longest = max(texts_of(tmp_path / "long.txt", learnable, max_length=48), key=len)
    assert longest.startswith("<s>user: red") and longest.endswith(" blue</s><s>assistant:") and len(longest) < 200


def test_one_prompt_is_too_few(learnable, tmp_path):
    (tmp_path / "one.txt").write_text("red\n\nred\n")
    with pytest.raises(ConfigError, match="at least two different prompts"):
        texts_of(tmp_path / "one.txt", learnable)


def test_held_out_prompts_are_never_trained_on_and_the_others_are_answered_anew():
    prompts = GivenPrompts([Prompt([number]) for number in range(50)])
    trained = [prompts.for_training(number) for number in range(400)]
    assert {one.tokens[0] for one in trained} == {*range(50)} - {one.tokens[0] for one in prompts.held_out()}
    assert len(prompts.held_out()) == 5
    assert {one.temperature for one in trained[:45]} == {0} and all(one.temperature for one in trained[45:])
