"""`specserve deploy` as a real process, and steady traffic for it."""

import json
import threading
from contextlib import contextmanager
from itertools import count

from typer.testing import CliRunner

from specserve.cli import app


def rollout(server, *words):
    return CliRunner().invoke(app, ["rollout", *map(str, words), "--url", server.url])


def status(server, model="chat"):
    """Its variants by name, and the kinds of its events."""
    facts = json.loads(rollout(server, "status", "--json").stdout)["models"][model]
    return {variant["name"]: variant for variant in facts["variants"]}, [event["event"] for event in facts["events"]]


@contextmanager
def steady_load(server, clients=2, pause=0.0, **fields):
    """Yields a list that gets, for each reply, the name of the variant that answered, or else the failure."""
    answers, stopped, numbers = [], threading.Event(), count()

    def ask():
        while not stopped.wait(pause):
            body = {"prompt": "the fox", "max_tokens": 8, "ignore_eos": True, "user": f"user {next(numbers)}"} | fields
            try:
                reply = server.http.post("/v1/completions", json=body)
                answers.append(
                    reply.json()["system_fingerprint"].rpartition("-")[0] if reply.is_success else reply.text
                )
            except Exception as error:
                answers.append(repr(error))

    threads = [threading.Thread(target=ask) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield answers
    finally:
        stopped.set()
        for thread in threads:
            thread.join()
