"""The folder of `--record-traffic`: its bounds, its sample, its permissions, and what its readers make of it."""

import errno
import json
import os
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager

import pytest

from specserve import ConfigError
from specserve.bench.prompt_file import RECORDED_PROMPTS, read_prompts
from specserve.deploy.deploy_file import read_deploy_file
from specserve.files.samples import read_samples
from specserve.files.traffic import HALF_LIFE_SECONDS, MAX_REQUEST_BYTES, RequestKey
from specserve.server.recording.recorder import MAX_UNWRITTEN, Recorder
from specserve.server.recording.reservoir import Reservoir
from tests.support.servers import wait_until
from tests.support.traffic import chat_record, stored, write_traffic

THEN = 1_700_000_000


@contextmanager
def opened(folder, max_requests=1000, max_bytes=1 << 20):
    (reservoir := Reservoir(folder, max_requests, max_bytes)).open()
    try:
        yield reservoir
    finally:
        reservoir.close()


def sizes(folder):
    return {RequestKey.of_file(path.name): path.stat().st_size for path in folder.iterdir()}


def mode(path):
    return path.stat().st_mode & 0o777


def chats(count):
    return [chat_record(f"question {number}", "answer") for number in range(count)]


@pytest.mark.parametrize(("max_requests", "max_bytes"), [(20, 10**6), (10**3, 2000)])
def test_it_holds_the_highest_priorities_that_fit_at_every_moment(tmp_path, max_requests, max_bytes):
    generator, offered = random.Random(0), {}
    with opened(tmp_path, max_requests, max_bytes) as reservoir:
        for hour in range(300):
            key = RequestKey(THEN + 3600 * hour, generator.getrandbits(48))
            offered[key] = generator.choice([10, 50, 400])
            reservoir.add(key, bytes(offered[key]))
            expected = {}
            for one in sorted(offered, key=lambda one: -one.priority):
                if len(expected) == max_requests or sum(expected.values()) + offered[one] > max_bytes:
                    break
                expected[one] = offered[one]
            assert sizes(tmp_path) == expected


def test_restarts_keep_the_sample_and_apply_lower_bounds(tmp_path):
    generator = random.Random(0)
    keys = [RequestKey(THEN + 3600 * hour, generator.getrandbits(48)) for hour in range(200)]
    for start in range(0, 200, 40):
        with opened(tmp_path, 10) as reservoir:
            for key in keys[start : start + 40]:
                reservoir.add(key, b"12345")
    keys.sort(key=lambda key: -key.priority)
    assert set(sizes(tmp_path)) == set(keys[:10])
    with opened(tmp_path, 10, max_bytes=17):
        assert set(sizes(tmp_path)) == set(keys[:3])


def test_each_week_of_steady_traffic_has_half_the_share_of_the_next():
    generator = random.Random(0)
    keys = [
        RequestKey(THEN - generator.randrange(10 * HALF_LIFE_SECONDS), generator.getrandbits(48)) for _ in range(10**5)
    ]
    kept = sorted(keys, key=lambda key: -key.priority)[:1000]
    weeks = Counter((THEN - key.time) // HALF_LIFE_SECONDS for key in kept)
    assert [weeks[age] for age in range(4)] == pytest.approx([500, 250, 125, 62], abs=35)


def test_requests_from_a_wrong_clock_do_not_keep_new_ones_out(tmp_path):
    now = int(time.time())
    (tmp_path / RequestKey(now + 10**9, 2**47).file_name).write_text("{}")
    with opened(tmp_path, 1) as reservoir:
        reservoir.add(key := RequestKey(now + 60, 2**48 - 1), b"{}")
    assert list(sizes(tmp_path)) == [key]


def test_the_room_of_deleted_requests_is_used_again(tmp_path):
    with opened(tmp_path, 2) as reservoir:
        for noise in (100, 101, 102):
            reservoir.add(RequestKey(THEN, noise), b"{}")
        for path in tmp_path.iterdir():
            path.unlink()
        os.utime(tmp_path, (THEN, THEN))  # the clock of a file system ticks more slowly than this test runs
        reservoir.add(RequestKey(THEN, 1), b"{}")
    assert list(sizes(tmp_path)) == [RequestKey(THEN, 1)]


@pytest.mark.parametrize("umask", [0, 0o022, 0o277])
def test_only_the_owner_can_read_it_whatever_the_umask(tmp_path, umask):
    earlier = os.umask(umask)
    try:
        folder = write_traffic(tmp_path / "new" / "traffic", chats(1))
    finally:
        os.umask(earlier)
    assert [mode(path) for path in (folder.parent, folder, *folder.iterdir())] == [0o700, 0o700, 0o600]


def test_a_folder_that_exists_is_made_private_and_loses_what_a_kill_left(tmp_path):
    (file,) = write_traffic(tmp_path, chats(1)).iterdir()
    (tmp_path / ".partial").write_text('{"version": 1, "requ')
    (tmp_path / "lost+found").mkdir()
    assert len(list(read_samples(str(tmp_path)))) == 1
    tmp_path.chmod(0o777)
    file.chmod(0o644)
    with opened(tmp_path):
        assert (mode(tmp_path), mode(file), (tmp_path / ".partial").exists()) == (0o700, 0o600, False)


def test_a_folder_that_is_not_free_is_refused_and_left_alone(tmp_path):
    with opened(tmp_path / "busy"), pytest.raises(ConfigError, match=r"another server records its traffic in .*busy"):
        Reservoir(tmp_path / "busy", 1, 1).open()
    tmp_path.chmod(0o755)
    with pytest.raises(ConfigError, match="holds 'busy', which is not recorded traffic"):
        Reservoir(tmp_path, 1, 1).open()
    assert mode(tmp_path) == 0o755
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"cannot record traffic in .*Not a directory"):
        Reservoir(tmp_path / "file", 1, 1).open()


def test_a_full_disk_is_one_line_and_recording_goes_on_afterwards(tmp_path, monkeypatch, caplog):
    failures = []

    def full(*_, **__):
        failures.append(1)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    recorder = Recorder("m", Reservoir(tmp_path, 10, 1 << 20))
    with recorder.running():
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", full)
            for _ in range(5):
                recorder.draw(1).fill(lambda: chat_record("lost", ""))
            wait_until(lambda: len(failures) == 5)
        recorder.draw(1).fill(lambda: chat_record("\ud83d secret", ""))
        recorder.draw(1).fill(lambda: chat_record("kept", ""))
    assert caplog.text.count("No space left on device") == 1
    assert "UnicodeEncodeError" in caplog.text and "secret" not in caplog.text
    assert [sample.messages[0]["content"] for sample in read_samples(str(tmp_path))] == ["kept"]
    assert len(list(tmp_path.iterdir())) == 1


def test_requests_are_dropped_while_the_writer_is_behind(tmp_path, caplog):
    has_begun, may_go_on = threading.Event(), threading.Event()

    def slowly():
        has_begun.set()
        assert may_go_on.wait(30)
        return chat_record("a", "b")

    recorder = Recorder("m", Reservoir(tmp_path, 1000, 1 << 20))
    with recorder.running():
        recorder.draw(1).fill(slowly)
        assert has_begun.wait(30)
        for _ in range(3 * MAX_UNWRITTEN):
            recorder.draw(1).fill(slowly)
        may_go_on.set()
    assert len(stored(tmp_path)) == 1 + MAX_UNWRITTEN
    assert caplog.text.count("faster than they can be written") == 1


def test_large_requests_are_left_out_and_a_full_folder_turns_most_away_on_arrival(tmp_path, caplog):
    recorder = Recorder("m", Reservoir(tmp_path, 1, 1 << 30))
    with recorder.running():
        assert recorder.draw(MAX_REQUEST_BYTES + 1) is None
        recorder.draw(1).fill(lambda: chat_record("a", "b" * MAX_REQUEST_BYTES))
    assert not stored(tmp_path) and caplog.text.count("larger than") == 1
    with recorder.running():
        for noise in (2**48 - 1, 2**48 - 2):
            recorder.submit(RequestKey(int(time.time()), noise), lambda: chat_record("a", "b"))
    assert not any(recorder.draw(1) for _ in range(100))


def test_readers_work_while_requests_come_and_go(tmp_path):
    def questions(samples):
        return [sample.messages[0]["content"] for sample in samples]

    before = questions(read_samples(str(write_traffic(tmp_path, chats(40)))))
    assert before != [f"question {number}" for number in range(40)]
    reading = read_samples(str(tmp_path))
    first = next(reading)
    with opened(tmp_path, 40) as reservoir:
        for noise in range(100, 120):
            reservoir.add(RequestKey(THEN, noise), json.dumps(chat_record("new", "")).encode())
    left = [question for question in before if int(question.split()[1]) >= 20]
    assert questions(reading) == [question for question in left if question != first.messages[0]["content"]]
    assert [question for question in questions(read_samples(str(tmp_path))) if question != "new"] == left


@pytest.mark.parametrize(
    "content",
    ["", "\0" * 9, '{"version": 1, "request": {"mess', "[]", json.dumps(chat_record(None, "")), "[" * 10**5],
    ids=["empty", "zeros", "cut", "list", "no text", "deep"],
)
def test_a_damaged_file_is_left_out_by_name(tmp_path, content, caplog):
    damaged = min(write_traffic(tmp_path, chats(3)).iterdir())
    damaged.write_text(content)
    assert len(list(read_samples(str(tmp_path)))) == 2
    assert f"{damaged}, which is damaged" in caplog.text


def test_another_version_and_another_kind_of_folder_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="has no requests that --record-traffic has stored"):
        list(read_samples(str(tmp_path)))
    write_traffic(tmp_path, [{"version": 2}])
    with pytest.raises(ConfigError, match="has version 2; this release reads version 1"):
        list(read_samples(str(tmp_path)))


def test_a_benchmark_takes_some_prompts_without_their_replies(tmp_path):
    prompts = read_prompts(write_traffic(tmp_path, chats(RECORDED_PROMPTS + 5)))
    assert [[message["role"] for message in prompt] for prompt in prompts] == [["user"]] * RECORDED_PROMPTS


def test_each_deployed_model_has_a_folder_of_its_own(tmp_path):
    models = {"chat": {"model": "a", "traffic-max-requests": 7}, "../x": {"model": "b"}}
    (file := tmp_path / "deploy.yaml").write_text(json.dumps({"models": models}))
    assert [entry.recording_config().record_traffic for entry in read_deploy_file(str(file), {})[0]] == [None, None]

    root = tmp_path / "traffic"
    entries, endpoint = read_deploy_file(str(file), {"record_traffic": str(root)})
    configs = [entry.recording_config() for entry in entries]
    assert [config.record_traffic for config in configs] == [str(root / "chat"), str(root / "%2E.%2Fx")]
    assert ([config.traffic_max_requests for config in configs], endpoint.record_traffic) == ([7, 10_000], None)
    with pytest.raises(ConfigError, match="a variant cannot set record_traffic"):
        entries[0].configs({"record_traffic": "elsewhere"})

    write_traffic(root / "chat", chats(2))
    assert len(list(read_samples(str(root)))) == 2
    write_traffic(root / "code", chats(1))
    with pytest.raises(ConfigError, match=r"several models; name one of .*chat, .*code"):
        list(read_samples(str(root)))
