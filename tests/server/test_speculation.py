"""What a client sees of speculation: predictions, its own cap, scopes and metrics."""

import openai
import pytest

from tests.support.engines import HI
from tests.support.servers import MODEL_NAME, running_server

STORY = [{"role": "user", "content": "Tell a short story about a lighthouse."}]


@pytest.fixture(scope="module")
def looking_up(smol_135m):
    with running_server(smol_135m, "--spec-tokens", "6") as server:
        yield server


def chat(server, key="unused", messages=STORY, **fields):
    create = server.client.with_options(api_key=key).chat.completions.create
    return create(model=MODEL_NAME, messages=messages, temperature=0, max_tokens=40, **fields)


def total(server, name, **labels):
    samples = [sample for sample in server.samples() if sample.name == f"specserve:{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def test_a_prediction_drafts_and_is_counted_alike_with_speculation_or_without(looking_up):
    plain = chat(looking_up, "a")
    words = plain.choices[0].message.content.split(" ")
    edited = " ".join([*words[:10], "purple", "elephants", *words[12:]])
    parts = [{"type": "text", "text": part} for part in (edited[:30], edited[30:])]
    whole = chat(looking_up, "b", prediction={"type": "content", "content": edited})
    *_, last = chat(
        looking_up,
        "c",
        prediction={"type": "content", "content": parts},
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"max_spec_tokens": 0},
    )
    details = whole.usage.completion_tokens_details
    assert whole.choices == plain.choices
    assert details == last.usage.completion_tokens_details
    assert (details.rejected_prediction_tokens, details.accepted_prediction_tokens > 34) == (2, True)
    assert total(looking_up, "accepted_tokens_total", drafter="prediction") > 25
    assert plain.usage.completion_tokens_details is None


def test_keys_and_salts_share_neither_text_nor_cache(looking_up):
    def accepted_and_cached(key, **extra):
        before = total(looking_up, "accepted_tokens_total")
        usage = chat(looking_up, key, extra_body=extra).usage
        return total(looking_up, "accepted_tokens_total") - before, usage.prompt_tokens_details.cached_tokens

    first, again = accepted_and_cached("d"), accepted_and_cached("d")
    assert again[0] > 25 > first[0]
    assert again[1] > 0 == first[1]
    assert accepted_and_cached("e") == accepted_and_cached("d", cache_salt="mine") == first
    assert accepted_and_cached("d", max_spec_tokens=0)[0] == 0
    assert total(looking_up, "speculation_gain") == pytest.approx(
        total(looking_up, "plain_decode_seconds_total") / total(looking_up, "decode_seconds_total")
    )


@pytest.mark.parametrize(
    "extra",
    [
        {"prediction": "text"},
        {"prediction": {"type": "audio", "content": "x"}},
        {"prediction": {"type": "content", "content": [{"type": "image_url"}]}},
        {"prediction": {"type": "content", "content": "word " * 9000}},
        {"max_spec_tokens": -1},
    ],
    ids=range(5),
)
def test_a_bad_field_is_named(looking_up, extra):
    with pytest.raises(openai.BadRequestError) as error:
        chat(looking_up, messages=HI, extra_body=extra)
    assert error.value.param in extra
