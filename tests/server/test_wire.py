"""What the engine's writer sends is what the API process reads."""

import os
import threading
from collections import Counter
from dataclasses import fields
from multiprocessing import Pipe

import numpy as np
import pytest

from specserve.engine.messages import Stats, Update
from specserve.server.engine_client.messages import Adding, Credentials, Report, Started, StartupFailure, Warm
from specserve.server.engine_client.wire import MessageWriter, receive_messages
from specserve_kernels.sampling import TokenScore
from tests.support.engines import Rig


def carried(messages):
    def send():
        with theirs:
            writer = MessageWriter(theirs)
            for message in messages:
                writer.send(message)

    ours, theirs = Pipe()
    threading.Thread(target=send).start()
    with ours:
        return list(receive_messages(ours))


def test_every_kind_of_message_arrives_equal(tiny):
    messages = [
        Credentials("abc", "avx2", None, 7),
        Rig(tiny).engine.info,
        StartupFailure("no such folder: \udcff", is_final=True),
        Warm(1 << 40),
        Adding("a/0"),
        Started({"a/0", "b/1"}, 3),
        Report([], Stats(), set()),
        Report([Update("a/0", 1, [*range(200_000)], '"\u2028\U0001f600\x00' * 100_000)], Stats(steps=1), {"a/0"}),
    ]
    assert carried(messages) == messages


@pytest.mark.parametrize(
    "rare",
    [
        {"scores": [TokenScore(5, -0.5, 1, [(5, -0.5)])]},
        {"finish_reason": "stop", "stop_reason": "\udcff", "accepted_prediction_tokens": 2},
        {"finish_reason": "error", "error_code": "nan_logits"},
        {"num_cached": 16},
        {"prompt_scores": []},
    ],
)
def test_an_update_with_more_than_text_loses_nothing(rare):
    report = Report([Update("a", 0, [4], "x"), Update("b", 3, [5], "y", **rare)], Stats())
    assert carried([report]) == [report]


def test_statistics_arrive_whole_although_draft_counts_are_sent_only_when_new():
    numbers = {one.name: place for place, one in enumerate(fields(Stats)) if one.name not in ("drafted", "accepted")}
    first = Stats(**numbers, drafted=Counter({("lookup", 0): 4}), accepted=Counter({("lookup", 0): 1}))
    same_counts, new_counts = first.copy(), first.copy()
    same_counts.steps, same_counts.kv_usage = np.int64(9), np.float64(0.25)
    new_counts.accepted = Counter({("lookup", 0): 2})
    received = [report.stats for report in carried([Report([], one) for one in (first, same_counts, new_counts)])]
    assert received == [first, same_counts, new_counts]
    assert received[1].drafted is received[0].drafted


@pytest.mark.parametrize("missing", [1, 10])
def test_a_frame_that_a_dying_engine_cuts_short_is_dropped(missing):
    ours, theirs = Pipe()
    MessageWriter(theirs).send(Warm(5))
    frame = os.read(ours.fileno(), 1000)
    os.write(theirs.fileno(), frame + frame[:-missing])
    theirs.close()
    assert list(receive_messages(ours)) == [Warm(5)]
