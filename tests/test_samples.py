"""The one reader of users' chats and texts."""

import json
from dataclasses import replace

import pytest

from specserve import ConfigError
from specserve.files.samples import Sample, read_samples

CHAT = [{"role": "user", "content": "the fox?"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"cityName": {}}}}}]


def samples_of(path, *records):
    path.write_text("\n".join(map(json.dumps, records)))
    return [replace(sample, place="") for sample in read_samples(str(path))]


def test_a_text_file_gives_a_sample_for_each_line_that_is_not_blank(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_bytes(b"\xef\xbb\xbfone\r\n \r\n  two\r\n")
    expected = [Sample(f"{path}, line 1", prompt="one"), Sample(f"{path}, line 3", prompt="  two")]
    assert list(read_samples(str(path))) == expected


def test_each_form_of_a_record(tmp_path):
    records = ["a", {"Text": "b"}, {"text": " "}, {"prompt": "c", "completion": "d"}, CHAT, {"messages": CHAT}]
    assert samples_of(tmp_path / "data.jsonl", *records) == [
        *(Sample("", prompt="a"), Sample("", prompt="b"), Sample("", prompt="c", completion="d")),
        *(Sample("", CHAT), Sample("", CHAT)),
    ]


@pytest.mark.parametrize("spelling", [lambda value: value, json.dumps], ids=["objects", "json text"])
def test_tools_and_template_arguments_keep_their_letter_case(tmp_path, spelling):
    record = {"Messages": CHAT, "Tools": spelling(TOOLS), "chat_template_kwargs": spelling({"myFlag": True})}
    assert samples_of(tmp_path / "data.jsonl", "a", record)[1] == Sample("", CHAT, TOOLS, {"myFlag": True})


def test_a_column_that_is_only_named_tools_is_ignored(tmp_path):
    assert samples_of(tmp_path / "data.jsonl", {"messages": CHAT, "tools": "a hammer"}) == [Sample("", CHAT)]


def test_an_entry_is_checked_when_it_is_reached(tmp_path):
    (tmp_path / "data.jsonl").write_text('"a"\n{"body": "b"}')
    samples = read_samples(str(tmp_path / "data.jsonl"))
    assert next(samples).prompt == "a"
    with pytest.raises(ConfigError, match='line 2 needs "text"'):
        next(samples)
