import json

import pytest

from specserve import ConfigError
from specserve.bench.traces import Arrival, read_trace, scale
from tests.server.test_bench import bench
from tests.support.servers import running_server

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.5000000,300,40\n2023-11-17 00:00:01.0,20,0\n"


def write(tmp_path, name, text, **how):
    (tmp_path / name).write_text(text, **how)
    return tmp_path / name


@pytest.mark.parametrize("text", [AZURE, AZURE.lower().replace(",", "; ").replace("\n", "\n\n"), f"Title\n{AZURE}"])
def test_azures_csv_as_people_save_it(tmp_path, text):
    path = write(tmp_path, "t.CSV", text, encoding="utf-8-sig", newline="\r\n")
    assert read_trace(path) == [Arrival(0, 300, 40), Arrival(1.5, 20, 1)]


def test_whole_numbers_as_a_spreadsheet_writes_them(tmp_path):
    path = write(tmp_path, "t.csv", AZURE.replace("300", "6755.0").replace(",40", ",1.374E+03"))
    assert read_trace(path)[0] == Arrival(0, 6755, 1374)
    path = write(tmp_path, "t.jsonl", '{"timestamp": 0, "input_length": 7.0, "output_length": 1e2, "hash_ids": [3.0]}')
    assert read_trace(path) == [Arrival(0, 7, 100, blocks=(3,))]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "a,b\n1,2", "no header row"),
        ("t.csv", AZURE.replace("2023-11-17", "17.11.2023"), "timestamp in .*line 3"),
        ("t.csv", AZURE.replace("300", "many"), "contexttokens in .*line 2"),
        *[("t.csv", AZURE.replace("300", bad), "contexttokens in") for bad in ("1.5E+00", "NaN", "1E+999999999")],
        ("t.jsonl", "[1]", "line 1 must be an object"),
        ("t.jsonl", "\n", "no requests"),
    ],
    ids=range(8),
)
def test_a_bad_trace_names_the_cause(tmp_path, name, text, message):
    with pytest.raises(ConfigError, match=message):
        read_trace(write(tmp_path, name, text))


def test_scaling_keeps_bursts():
    scaled = scale([Arrival(seconds, 1000, 5) for seconds in (0, 1, 1, 10, 99)], 0.1, 2, 2, 1)
    assert [one.seconds for one in scaled] == pytest.approx([0, 0.15, 0.15, 1.5])
    assert {(one.prompt_tokens, one.output_tokens, one.kind) for one in scaled} == {(100, 1, "high priority")}


def test_a_replay_counts_answers_refusals_and_shared_prefixes(tiny, tmp_path):
    shared = [
        {"timestamp": 700 * n, "input_length": 1500, "output_length": 16, "hash_ids": [0, 1, 2 + n]} for n in range(2)
    ]
    burst = [{"timestamp": 1400, "input_length": 4000, "output_length": 2000, "label": "[b]"}] * 30
    path = write(tmp_path, "t.jsonl", "\n".join(map(json.dumps, shared + burst)))
    with running_server(tiny, "--max-num-seqs", 1, "--max-waiting-requests", 1) as server:
        flags = ["--url", server.url, "--trace", path, "--length-scale", 0.125]
        (result,) = json.loads(bench(*flags, "--json").stdout)["results"]
        assert "normal" in bench(*flags, "--requests", 1).stdout
    many, few = result["kinds"]
    assert (few["answered"], result["cached_tokens"], result["shortened"], result["first_fault"]) == (2, 128, 30, None)
    assert many["answered"] + many["refused"] == 30
    assert min(many["answered"], many["refused"]) > 0
