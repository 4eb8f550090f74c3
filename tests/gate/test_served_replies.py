"""The gate asks and reads as the server does: reasoning, template arguments, tools, formats and cut-off replies."""

import json
import shlex
import shutil
from datetime import datetime

import pytest
from transformers.utils import chat_template_utils

from specserve import ConfigError, GateError, evaluate
from specserve.config.engine import EngineConfig
from specserve.models.checkpoint import Checkpoint
from specserve.server.settings import ChatSettings
from specserve_eval.admission import admit
from specserve_eval.front_end import FrontEnd
from specserve_eval.lm import SpecserveLM
from specserve_eval.record import RECORD_FILE
from specserve_eval.reports import markdown
from specserve_eval.settings import TaskSpec
from specserve_eval.tasks import load_tasks
from tests.gate.conftest import run
from tests.support.chain_models import TEMPLATE, save_chain_model
from tests.support.quizzes import instances, write_rows
from tests.support.servers import MODEL_NAME, running_server
from tests.support.traffic import chat_record, write_traffic

OSLO, BERN = (f'{{"name": "weather", "arguments": {{"City": "{city}", "days": 2}}}}' for city in ("Oslo", "Bern"))
CHAINS = [
    ["<think?>", "<think>", "Paris", "\n\n", "</think>", "\n\n\n", "Rome", "\n\n\n\n", "Milan"],
    ["<brief>", "Lisbon"],
    ["<plain?>", "Madrid"],
    ["<long?>", "well ", "now ", "then ", "Vienna"],
    ["<call?>", "<tool_call>", OSLO, "</tool_call>"],
    ["<json?>", '{"Age": 30.0, "name": "Ann"}'],
]
OTHERS = [["<call?>", "<tool_call>", BERN, "</tool_call>"], ["<json?>", '{"name":"Ann","Age":30}']]
PIECES = [piece for chain in (*CHAINS, *OTHERS) for piece in chain]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": {"City": {}}}}}]
SMALL = {"guard_prompts": 4, "long_document_tokens": 64, "margin": 20, "use_tqdm": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chain_model(tmp_path_factory.mktemp("chain"), CHAINS, PIECES)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """It calls the tool for another city, and spells the same JSON in another way."""
    return save_chain_model(tmp_path_factory.mktemp("other"), [*CHAINS, *OTHERS], PIECES)


def rows(cue, count=40, **columns):
    return [{"prompt": f"question {number} {cue}", **columns} for number in range(count)]


def chat(text, *before):
    return [*before, {"role": "user", "content": text}]


def score(model, path, **settings):
    return evaluate(model, tasks=[settings.pop("task", {}) | {"name": path}], **settings).tasks[0].candidate.value


def judge(candidate, baseline, path, **settings):
    return evaluate(candidate, baseline, tasks=[path], record=path.parent / RECORD_FILE, **SMALL | settings)


@pytest.mark.parametrize("parser", [None, "qwen3"])
def test_reasoning_is_neither_scored_nor_stopped_on(model, tmp_path, parser):
    for answer, wanted in [("Paris", 0), ("Rome", 100)]:
        with_tools = {"messages": chat("<think?>"), "tools": TOOLS, "answer": answer}
        for given in (rows("<think?>", 2, answer=answer), [with_tools]):
            assert score(model, write_rows(tmp_path / "a.jsonl", given), reasoning_parser=parser) == wanted
    write_rows(tmp_path / "data.jsonl", rows("<think?>", 2))
    (tmp_path / "until.yaml").write_text(
        "task: until\ndataset_path: json\ndataset_kwargs: {data_files: {test: data.jsonl}}\ntest_split: test\n"
        'doc_to_text: prompt\ndoc_to_target: Rome\ngeneration_kwargs: {until: ["\\n\\n"]}\n'
        "metric_list: [{metric: exact_match}]\n"
    )
    assert score(model, tmp_path / "until.yaml", reasoning_parser=parser) == 100


def test_reasoning_that_the_template_opens(model, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", rows("<think>", 2, answer="Paris"))
    assert score(model, path) == 0


def test_template_arguments_are_used_and_bind_the_verdict(model, tmp_path):
    folder, path = shutil.copytree(model, tmp_path / "model"), tmp_path / "a.jsonl"
    write_rows(path, rows("<plain?>", answer="Lisbon"))
    (config := tmp_path / "serve.yaml").write_text("default-chat-template-kwargs: {brief: true}\n")
    (gate := tmp_path / "gate.yaml").write_text("tasks: [a.jsonl]\nmargin: 20\nlong-document-tokens: 64\n")
    assert score(folder, path) == 0
    assert run("eval", folder, "--baseline", folder, "--config", config, "--gate", gate).exit_code == 0
    assert admit(EngineConfig(str(folder)), None, None, ChatSettings({"brief": True})).plan
    assert "default_chat_template_kwargs was" in run("serve", folder, "--require-gate").stderr
    refusal = run("serve", folder, "--require-gate", "--default-chat-template-kwargs", '{"brief": 1}').stderr
    assert run(*shlex.split(refusal.split("`")[1])[1:]).exit_code == 0
    assert admit(EngineConfig(str(folder)), None, None, ChatSettings({"brief": 1})).plan


@pytest.mark.parametrize("as_chats", [False, True])
def test_cut_off_replies_are_shown_and_too_many_block_a_verdict(model, tmp_path, as_chats):
    given = rows("<plain?>", 30, answer="Madrid") + rows("<long?>", 20, answer="Vienna")
    given = [row | {"answer": [row["answer"], f"a{number}"]} for number, row in enumerate(given)]  # none is a guess
    if as_chats:
        given = [{"messages": chat(row["prompt"]), "answer": row["answer"]} for row in given]
    path = write_rows(tmp_path / "a.jsonl", given)
    result = judge(model, model, path, max_tokens=3)
    assert (result.verdict, result.tasks[0].cut_off) == ("INCONCLUSIVE", {"baseline": 20, "candidate": 20})
    assert "40% of a model's replies" in result.reasons[0] and "raise --max-tokens" in result.reasons[0]
    assert "| a: replies cut off | 20 | 20 |" in markdown.of_gate(result)
    (other := tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, rows("<brief>", answer="Lisbon"))))
    assert "cut off 20" in judge(model, model, other, optional_tasks=[path], max_tokens=3).plan["left_out"]["a"]
    assert judge(model, model, path, max_tokens=3, max_cut_off=40).verdict == "PASS"
    assert judge(model, model, path, max_tokens=5).tasks[0].cut_off == {"baseline": 0, "candidate": 0}
    with pytest.raises(GateError, match="max_tokens cut off 40 of its replies"):
        judge(model, model, write_rows(path, rows("<long?>", answer="Vienna")), max_tokens=3)


BRIEF = {"role": "system", "content": "be brief"}
LAYOUTS = {
    "system.csv": "System,Prompt,Answer\nbe brief,x,Lisbon\n,<plain?>,Madrid\n",
    "truth.csv": "question;ground_truth\n<plain?>;Madrid\n",
    "title.csv": "Context,our support set\nprompt,answer\n<plain?>,Madrid\n",
    "object.csv": 'prompt,answer\n<json?>,"{""name"":""Ann"",""Age"":30}"\n',
    "cells.csv": 'messages,max_tokens,answer\n"[{""role"": ""user"", ""content"": ""<plain?>""}]",9,Madrid\n',
    "prose.jsonl": {"tools": TOOLS[0], "messages": [*chat("<plain?>"), {"role": "assistant", "content": "Any."}]},
    "turns.jsonl": {"messages": [*chat("x", BRIEF), {"role": "assistant", "content": "Lisbon"}]},
    "input.jsonl": {"input": chat("x", BRIEF), "ideal": ["Porto", "Lisbon"]},
    "cased.jsonl": {"Messages": [{"Role": "User", "Content": "x"}], "System": "be brief", "Ground Truth": "Lisbon"},
    "item.jsonl": {"item": {"input": chat("<plain?>"), "ground_truth": "Madrid"}},
    "share.jsonl": {"conversations": [{"from": "human", "value": "<plain?>"}, {"from": "gpt", "value": "Madrid"}]},
    "kwargs.jsonl": {"prompt": "x", "chat_template_kwargs": {"brief": True}, "answer": "Lisbon"},
    "json.jsonl": {"prompt": "<json?>", "answer": {"name": "Ann", "Age": 30}},
    "call.jsonl": {"prompt": "<call?>", "tools": TOOLS, "answer": json.loads(OSLO)},
    "none.jsonl": {"prompt": "<plain?>", "tools": [TOOLS[0]["function"]], "expected_tool_calls": []},
    "called.jsonl": {
        "tools": TOOLS,
        "messages": [
            *chat("<call?>"),
            {
                "role": "assistant",
                "tool_calls": [{"function": {"name": "weather", "arguments": '{"days": 2.0, "City": "Oslo"}'}}],
            },
        ],
    },
    "choices.jsonl": {"input": chat("x", BRIEF), "choices": ["Madrid", "Lisbon"], "answer": "Lisbon"},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_chats_as_users_lay_them_out(model, tmp_path, name):
    content = LAYOUTS[name] if isinstance(LAYOUTS[name], str) else f"{json.dumps(LAYOUTS[name])}\n\n"
    (tmp_path / name).write_text(content, encoding="utf-8-sig", newline="\r\n")
    assert score(model, tmp_path / name, task={"chat": True}) == 100


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "<json?>", "answer": {"name": "Ann", "age": 30}},
        {"prompt": "<json?>", "answer": {"name": "Ann"}},
        {"prompt": "<call?>", "tools": TOOLS, "answer": json.loads(BERN)},
        {"prompt": "<call?>", "tools": TOOLS, "answer": [json.loads(OSLO)] * 2},
        {"prompt": "<call?>", "tools": TOOLS, "expected_tool_calls": []},
        {"prompt": "<call?>", "tools": TOOLS, "tool_choice": "none", "answer": json.loads(OSLO)},
    ],
)
def test_other_json_and_other_calls_are_wrong(model, tmp_path, row):
    assert score(model, write_rows(tmp_path / "a.jsonl", [row])) == 0


@pytest.mark.parametrize(
    ("row", "match", "message"),
    [
        ({"prompt": "x", "answer": "{"}, "json", "line 1 has an answer that is not valid JSON"),
        ({"prompt": "x", "answer": "y"}, "tool_call", "line 1 needs as its answer a call"),
        ({"messages": chat("x"), "tools": [{"function": {}}]}, None, "line 1: a tool needs"),
        ({"prompt": "x", "tools": str(TOOLS)}, None, "line 1 has a tools that is not valid JSON"),
        ({"prompt": str(chat("x"))}, None, "line 1 has a prompt that is not valid JSON"),
        ({"messages": chat("x"), "max_tokens": "many"}, None, "line 1: max_tokens must be"),
        ({"messages": chat("x " * 2000)}, None, "line 1: .*context"),
        ({"messages": [{"role": "assistant", "content": "x"}]}, None, "no message before"),
    ],
)
def test_a_bad_request_is_named_before_a_model_is_loaded(model, tmp_path, loads, row, match, message):
    with pytest.raises(ConfigError, match=message):
        score(model, write_rows(tmp_path / "a.jsonl", [row]), task={"match": match})
    assert not loads


@pytest.mark.slow
def test_the_gate_gets_the_servers_prompts_and_replies(base):
    schema = {"type": "object", "properties": {"Kind": {"enum": ["a", "b"]}}, "required": ["Kind"]}
    bodies = [
        {"messages": chat("the fox", BRIEF), "stop": ["e"]},
        {"messages": chat("a dog"), "tools": TOOLS, "tool_choice": "required"},
        {"messages": chat("red"), "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    ]
    settings = ChatSettings({"speaker": "owl"}, "qwen3", "mistral")
    flags = ["--default-chat-template-kwargs", '{"speaker": "owl"}', "--reasoning-parser", "qwen3"]
    front_end, lm = FrontEnd(Checkpoint(str(base)), settings, 512), SpecserveLM(str(base), use_tqdm=False)
    with running_server(base, *flags, "--tool-call-parser", "mistral") as server:
        for body in bodies:
            exchange = front_end.exchange(body, 48)
            reply = exchange.reply(next(lm.run([exchange.request()]))[1])
            extra = {"return_token_ids": True}
            asked = {"model": MODEL_NAME, "temperature": 0, "max_tokens": 48, "extra_body": extra, **body}
            (served,) = server.client.chat.completions.create(**asked).choices
            calls = [[call.function.name, call.function.arguments] for call in served.message.tool_calls or ()]
            assert (exchange.prompt, reply.tokens) == (served.prompt_token_ids, served.token_ids)
            assert (reply.text, reply.calls) == (served.message.content or "", calls)


def test_a_run_across_midnight_has_one_date(tmp_path, monkeypatch):
    template = "{% set form = '%d %b' %}{{ strftime_now(form) }}{{ strftime_now('%j') }}" + TEMPLATE
    folder = save_chain_model(tmp_path, CHAINS, template=template)
    days = (datetime(2030, 1, 1 + count % 28) for count in range(10**6))
    monkeypatch.setattr(chat_template_utils, "datetime", type("Clock", (), {"now": lambda: next(days)}))
    tokenizer = Checkpoint(str(folder)).tokenizer
    assert tokenizer.render_chat(chat("x"), {}) != tokenizer.render_chat(chat("x"), {})
    for given in (rows("<plain?>", answer="Madrid"), rows("<call?>", tools=TOOLS)):
        assert judge(folder, folder, write_rows(tmp_path / "a.jsonl", given)).verdict == "PASS"


@pytest.mark.parametrize("sampler", ["", "fewshot_config: {sampler: first_n}\n"])
def test_an_item_is_never_its_own_example(tmp_path, sampler):
    path = write_rows(tmp_path / "data.jsonl", [{"prompt": f"q{n}.", "answer": f"a{n}."} for n in range(6)])
    (tmp_path / "own.yaml").write_text(
        "task: own\ndataset_path: json\ndataset_kwargs: {data_files: {test: data.jsonl}}\ntest_split: test\n"
        f"doc_to_text: prompt\ndoc_to_target: answer\n{sampler}"
    )
    for name in (path, tmp_path / "own.yaml"):
        (task,) = load_tasks([TaskSpec(str(name), num_fewshot=3)], None, can_chat=False)
        for number in range(6):
            context = task.requests(number, None)[0].args[0]
            assert context.count("q") == 4 and f"a{number}." not in context


def test_lm_evals_usual_model_arguments(model):
    usual = f"pretrained={model},add_bos_token=True,enable_thinking=False,think_end_token=</think>"
    lm = SpecserveLM.create_from_arg_string(usual, {"batch_size": 1, "use_tqdm": False})
    assert lm.tok_encode("x")[0] == 1 and lm.tok_encode("<s>x").count(1) == 1
    asked = [(cue, {"until": ["\n\n"]}) for cue in ("<think?>", "Paris", "<plain?>")]
    assert lm.generate_until(instances("generate_until", asked)) == ["Rome", "Rome", "Madrid"]
    thinking = SpecserveLM(str(model), enable_thinking=False, chat_template="{{ enable_thinking }}")
    assert thinking.apply_chat_template(chat("x")) == "False"


def test_without_labels_a_changed_call_counts_and_respelled_json_does_not(model, other, tmp_path):
    settings = {"max_kl": 100, "max_length_change": 100}
    same = judge(other, model, write_rows(tmp_path / "a.jsonl", rows("<json?>")), **settings)
    assert (same.verdict, same.tasks[0].lost, same.tasks[0].margin) == ("PASS", 0, 10)
    assert "The share of changed results on a is shown to be below 10%." in same.reasons

    path = write_rows(tmp_path / "b.jsonl", rows("<plain?>", 30, tools=TOOLS) + rows("<call?>", 10, tools=TOOLS))
    changed = judge(other, model, path, **settings)
    assert (changed.verdict, changed.tasks[0].lost, len(changed.lost_items)) == ("FAIL", 10, 10)
    assert changed.lost_items[0].candidate == 'weather({"City": "Bern", "days": 2})'
    assert judge(other, model, path, **settings, max_changed=45).verdict == "PASS"
    assert "Bern" not in (tmp_path / RECORD_FILE).read_text()

    guards = {guard.name: guard.verdict for guard in judge(other, model, path).guards}
    assert (guards["KL"], guards["KL in b"]) == ("PASS", "FAIL")


def test_recorded_traffic_is_a_task(model, other, tmp_path, caplog):
    records = [chat_record(f"{number} <call?>", "stored", tools=TOOLS) for number in range(40)]
    folder = write_traffic(tmp_path / "traffic", [*records, chat_record("x " * 2000, "too long")])
    result = judge(model, model, folder)
    assert (result.verdict, result.tasks[0].items) == ("PASS", 40)
    assert "Leaving out 1 requests" in caplog.text
    with pytest.raises(GateError, match="tool_call_parser was unset for its tasks, and is now mistral"):
        admit(EngineConfig(str(model)), str(tmp_path), None, ChatSettings(tool_call_parser="mistral"))
    failed = judge(other, model, folder, max_kl=100)
    assert failed.verdict == "FAIL" and failed.lost_items and "Bern" not in markdown.of_gate(failed)


def test_replies_that_never_leave_their_reasoning_are_no_evidence(model, tmp_path):
    given = [{"messages": chat(f"{number} <think?>"), "max_tokens": 3} for number in range(40)]
    assert judge(model, model, write_rows(tmp_path / "a.jsonl", given)).verdict == "INCONCLUSIVE"


def test_a_baseline_without_results_is_no_evidence(model, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", rows("<plain?>", tools=TOOLS))
    with pytest.raises(GateError, match="called a tool for only 0 of 40 prompts"):
        evaluate(model, model, tasks=[{"name": path, "match": "tool_call"}], record=tmp_path, **SMALL)


def test_more_tokens_meet_a_gate_that_asks_for_fewer(model, tmp_path):
    (gate := tmp_path / "gate.json").write_text(
        json.dumps({"tasks": ["a.jsonl"], "max_tokens": 9, "margin": 20, "long_document_tokens": 64})
    )
    for given in (rows("<long?>", answer="Vienna"), rows("<long?>")):
        write_rows(tmp_path / "a.jsonl", given)
        plan = evaluate(model, model, gate=gate, max_tokens=20, record=tmp_path).plan["id"]
        assert admit(EngineConfig(str(model)), str(tmp_path), None, gate=str(gate)).plan == plan


def test_traffic_is_judged_with_the_template_arguments_under_test(tmp_path):
    variables = {"chat_template_kwargs": {"brief": True, "own": 1}, "template_kwargs_from_server": ["brief"]}
    (task,) = load_tasks([TaskSpec(str(write_traffic(tmp_path, [chat_record("x", "y", **variables)])))], None, True)
    assert task.requests(0, None)[0].args[0]["chat_template_kwargs"] == {"own": 1}


def test_eval_shows_lost_items_the_guards_reasons_and_earlier_verdicts(model, other, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", rows("\x1b[2J<call?>", tools=TOOLS, answer=json.loads(OSLO)))
    judge(other, model, path, max_items=30)
    shown = run("eval", other, "--baseline", model, "--tasks", path, "--record", tmp_path).stdout
    for words in ("Lost items (5 of 40)", '"City": "Bern"', "The KL guard held", "- FAIL on a at a margin of 20"):
        assert words in shown
    assert "\x1b[2J" not in shown
