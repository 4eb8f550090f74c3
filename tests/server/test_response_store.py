"""Stored responses: `previous_response_id`, item references, fetching, and the store's bounds."""

import asyncio
import json
import random
import tracemalloc

import openai
import pytest

from specserve.server.api.calls import Context
from specserve.server.api.response_schemas import ResponsesBody
from specserve.server.api.responses import ResponseCall
from specserve.server.http.errors import ApiError
from specserve.server.response_store import ResponseStore, Turn
from specserve.server.settings import ServerConfig
from tests.support.local_service import local_service
from tests.support.servers import MODEL_NAME


@pytest.fixture
def service(smol):
    with local_service(smol, api_key=["-", "other"], response_store_bytes=100_000) as started:
        started.script = "Noted."
        yield started


def create(service, words, **fields):
    return service.client.responses.create(model=MODEL_NAME, input=words, **fields)


def test_a_chain_has_the_prompt_of_the_whole_input_without_old_instructions(service):
    first = create(service, "One", instructions="Old.")
    with service.client.responses.stream(model=MODEL_NAME, input="Two", previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    create(service, "A branch", previous_response_id=first.id)
    fields = {"instructions": "New.", "previous_response_id": second.id}
    third = create(service, "Three", **fields)
    one, two, three = ({"role": "user", "content": words} for words in ("One", "Two", "Three"))
    create(service, [one, *first.output, two, *second.output, three], instructions="New.")
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": second.output[0].id}]
    create(service, [one, references[0], two, references[1], three], instructions="New.")
    assert service.seen[-3].prompt == service.seen[-2].prompt == service.seen[-1].prompt
    assert third.previous_response_id == second.id
    assert service.client.responses.input_tokens.count(input="Three", **fields).input_tokens == third.usage.input_tokens


def test_a_response_can_be_fetched_until_it_is_deleted_and_its_successors_go_on(service):
    responses, first = service.client.responses, create(service, "One", metadata={"a": "b"})
    second = create(service, "Two", previous_response_id=first.id)
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    for act in (responses.retrieve, responses.delete):
        with pytest.raises(openai.NotFoundError):
            act(first.id)
    with pytest.raises(openai.BadRequestError, match="not found") as refusal:
        create(service, "Two", previous_response_id=first.id)
    assert refusal.value.code == "previous_response_not_found"
    create(service, "Three", previous_response_id=second.id)
    assert "One" in service.rig.engine.tokenizer.decode(service.seen[-1].prompt)


def test_nothing_is_kept_with_store_false_or_of_a_response_beyond_the_share(service):
    assert create(service, "One", store=False).store is False
    assert create(service, "One", metadata={"a": "b" * 50_000}).store is False
    assert service.responses.num_bytes == 0


def test_a_key_can_neither_read_nor_flush_anothers_responses(service):
    mine, other = create(service, "Mine"), service.client.with_options(api_key="other").responses
    for act in (other.retrieve, other.delete):
        with pytest.raises(openai.NotFoundError):
            act(mine.id)
    for fields in ({"previous_response_id": mine.id, "input": "Hi"}, {"input": [{"id": mine.output[0].id}]}):
        with pytest.raises(openai.BadRequestError, match="not found"):
            other.create(model=MODEL_NAME, **fields)
    flood = [other.create(model=MODEL_NAME, input="Hi", metadata={"a": "b" * 20_000}) for _ in range(6)]
    with pytest.raises(openai.NotFoundError):
        other.retrieve(flood[0].id)
    assert service.client.responses.retrieve(mine.id) == mine


def test_references_cannot_make_a_small_body_huge(service):
    service.script = "word " * 1000
    service.chunk = 1000
    references = [{"id": create(service, "Hi").output[0].id}] * 2000
    with pytest.raises(openai.BadRequestError, match="larger than"):
        create(service, references)


def test_a_call_does_not_keep_its_own_copy_of_the_stored_conversation(smol):
    store, context = ResponseStore(ServerConfig(), 0), Context(smol.input_processor, MODEL_NAME)
    store.put(
        "", "old", b"{}", Turn(json.dumps({"type": "reasoning", "encrypted_content": "x" * 10**6}).encode(), None)
    )
    body = ResponsesBody.of({"input": "Hi", "previous_response_id": "old"})
    ResponseCall(store, body, context)
    tracemalloc.start()
    calls = [ResponseCall(store, body, context) for _ in range(5)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held / len(calls) < 10**5


def test_running_requests_hold_no_more_than_their_keys_share(service):
    items = [{"type": "reasoning", "encrypted_content": "x" * 20_000}, {"role": "user", "content": "Hi"}]
    other = service.client.with_options(api_key="other").responses
    with service.responses.reserving(service.keys.identify("Bearer -").scope, 40_000):
        assert create(service, items).store is False
        assert other.create(model=MODEL_NAME, input=items).store is True
    assert [create(service, items).store for _ in range(4)] == [True] * 4


def test_a_response_of_several_slices_can_be_fetched(smol):
    with local_service(smol) as service:
        service.script = "Noted."
        response = create(service, "One", metadata={"a": "é" * 100_000})
        assert service.client.responses.retrieve(response.id) == response
        with pytest.raises(openai.BadRequestError, match="metadata may have at most"):
            create(service, "One", metadata={"a": "b" * 2**18})


def test_the_sdk_hears_of_a_failure_before_the_first_token_and_nothing_is_stored(service, monkeypatch):
    async def fail(state):
        state.start()
        await asyncio.sleep(0.05)
        state.fail(ApiError(500, "the engine failed", code="engine_failed"))

    monkeypatch.setattr(service, "_deliver", fail)
    with service.client.responses.stream(model=MODEL_NAME, input="Hi") as stream:
        *_, last = stream
    assert (last.type, last.sequence_number, last.response.error.message) == ("response.failed", 2, "the engine failed")
    assert (last.response.store, service.responses.num_bytes) == (False, 0)


def test_a_long_chain_takes_linear_memory():
    store, turn = ResponseStore(ServerConfig(response_store_entries=50_000), 0), None
    for number in range(20_000):
        assert store.put("", str(number), b"{}", turn := Turn(b"x" * 100, turn))
    assert store.num_bytes < 20_000 * 1200
    assert len(store.get("", "19999").turn.conversation()) == 20_000


def test_without_keys_the_scopes_are_apart_but_share_one_bound():
    store = ResponseStore(ServerConfig(response_store_entries=2), 0)
    for scope in "abc":
        store.put(scope, "id", scope.encode(), Turn(b"", None))
    assert [entry and entry.response for entry in (store.get(scope, "id") for scope in "abcd")] == [
        None,
        b"b",
        b"c",
        None,
    ]


def test_the_bounds_hold_for_all_that_is_kept_alive_under_random_use():
    dice, now, made = random.Random(0), 0.0, []
    config = ServerConfig(response_store_bytes=30_000, response_store_entries=12, response_store_ttl=20)
    store = ResponseStore(config, 1, lambda: now)
    for number in range(600):
        now += dice.random()
        previous = dice.choice(made[-15:])[2] if made and dice.random() < 0.8 else None  # it may have been evicted
        turn = Turn(b"x" * dice.randrange(3000), previous)
        if store.put("key", str(number), b"y" * dice.randrange(1000), turn):
            assert store.get("key", str(number))
            made.append((str(number), now, turn))
        if dice.random() < 0.2:
            store.delete("key", dice.choice(made[-5:])[0])
        store.drop_expired()
        kept = {since: entry for name, since, _ in made[-60:] if (entry := store.get("key", name))}
        turns = set()
        for entry in kept.values():
            turn = entry.turn
            while turn:
                turns.add(turn)
                turn = turn.previous
        assert store.num_bytes == sum(one.num_bytes for one in (*turns, *kept.values())) <= 30_000
        assert len(kept) <= 12 and all(now - since < 20 for since in kept)
    now += 20
    store.drop_expired()
    assert store.num_bytes == 0
