"""Tasks and gate files as people and spreadsheets save them."""

import json
from dataclasses import replace
from importlib import resources

import pytest
from lm_eval.tasks import TaskManager

from specserve import ConfigError, GateError, evaluate
from specserve_eval.settings import GateSettings, TaskSpec
from specserve_eval.tasks import definitions, load_tasks
from specserve_eval.tasks.answer_items import read_items
from specserve_eval.tasks.matching import is_match
from tests.support.quizzes import choice_rows, phrases, write_rows

ITEMS = [("What is 2, plus 2?", "4"), ('Say "café"; then\nstop', "café"), ("{{ 7 * 7 }} <b>", "a;b")]
CLEAN = 'prompt,answer\n"What is 2, plus 2?",4\n"Say ""café""; then\nstop",café\n{{ 7 * 7 }} <b>,a;b\n'
SEMICOLONS = (
    'Question ; Expected Answer;\nWhat is 2, plus 2?;4;\n"Say ""café""; then\nstop";café;\n{{ 7 * 7 }} <b>;"a;b";\n'
)
LINES = [json.dumps({"Prompt": prompt, "ANSWER": 4 if answer == "4" else answer}) for prompt, answer in ITEMS]
SAVED = {
    "clean.csv": CLEAN,
    "excel.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + SEMICOLONS + ";;\n\n",
    "title.csv": "Our regression set,\n,\n" + CLEAN.replace(",4\n", ", 4 \n,\n\nPrompt,Answer\n"),
    "tabs.tsv": "id\tTarget\tInput\n1\t4\tWhat is 2, plus 2?\n"
    '2\tcafé\t"Say ""café""; then\nstop"\n3\ta;b\t{{ 7 * 7 }} <b>',
    "decomposed.csv": CLEAN.replace("é", "e\u0301"),
    "repeats.csv": CLEAN + '"What is 2, plus 2?",4\n',
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(LINES),
    "array.json": f"[{','.join(LINES)}]",
}


def load(name, data_dir=None, **spec):
    return load_tasks([TaskSpec(str(name), **spec)], data_dir, can_chat=False)[0]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize("name", SAVED)
def test_a_file_of_answers_reads_the_same_however_it_was_saved(tmp_path, name):
    task, clean = load(saved(tmp_path, name, SAVED[name])), load(saved(tmp_path, "reference.csv", CLEAN))
    assert (task.digest, task.order) == (clean.digest, clean.order)
    for index, (prompt, answer) in enumerate(ITEMS):
        (request,) = task.requests(index, None)
        request.resps.append(f"It is {answer.upper()}.")
        outcome = task.outcome(index, [request])
        assert (request.args[0], outcome.expected, outcome.score) == (prompt, answer, 1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "name,value\nx,y\n", "no header row with a prompt"),
        ("a.csv", "prompt,answer\n", "has no prompts"),
        ("a.csv", "prompt,answer\nx,y\none, two,3\n", "line 3 has more cells than the header"),
        ("a.csv", 'prompt,answer\n"x\ny",z\n"open,1\nnext,2\n', "line 4 is not valid CSV"),
        ("a.csv", "prompt,answer,\nHow many?,1,000\n", "line 2 has more cells than the header"),
        ("a.csv", "prompt,a,b,c,answer\nBlood group?,O,A,B,B\n", "one choice's letter and another's text"),
        ("a.csv", "prompt,answer\nx,\n", "line 2 has an empty answer"),
        ("a.csv", "prompt,answer\nx\n", "line 2 needs a prompt"),
        ("a.csv", "prompt,answer,Answer\nx,y,z\n", "two columns named answer"),
        ("a.csv", CLEAN.encode("utf-16"), "as UTF-8 text"),
        ("a.csv", CLEAN.encode("cp1252"), "as UTF-8 text"),
        ("a.xlsx", b"PK", "save it as .csv"),
        ("a.jsonl", '{"prompt": "x", "answer": "y"}\n{"prompt": "x"', "line 2 is not valid JSON"),
        ("a.jsonl", '{"prompt": "x", "answer": [["y"]]}', "one that is not text"),
        ("a.jsonl", '{"prompt": "\\ud800", "answer": "y"}', "not valid Unicode"),
        ("a.jsonl", '{"prompt": "x", "choices": ["p", "q"], "answer": 1}', "neither one of the choices nor its letter"),
        ("a.jsonl", '{"prompt": "x", "choices": ["p", "q"], "answer": "p"}\n' + LINES[0], "every item has choices"),
        ("a.yaml", "tasks: [x]", "no lm-eval task"),
        ("a.yaml", "task: [", "cannot use the task"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    with pytest.raises((ConfigError, GateError), match=message):
        load(saved(tmp_path, name, content))


def test_choices_in_lettered_columns(tmp_path):
    table = load(saved(tmp_path, "a.csv", "Question;A;B;C;Answer\nx;p;q;r;c\ny;p;;r;C\nz;p;q;;Q\n"))
    rows = [("x", "pqr", "r"), ("y", "pr", "B"), ("z", "pq", "q")]
    lines = write_rows(tmp_path / "b.jsonl", [{"prompt": p, "choices": list(c), "answer": a} for p, c, a in rows])
    assert table.digest == load(lines).digest
    assert table.chance([0, 1, 2]) == pytest.approx((1 / 3 + 1 / 2 + 1 / 2) / 3)


@pytest.mark.parametrize(
    ("method", "reply", "answer", "expected"),
    [
        ("contains", "The capital is  PARIS.", "Paris", True),
        ("contains", "A comparison", "Paris", False),
        ("contains", "I do not know", "no", False),
        ("contains", "It makes 14, or 4.5, or -4", "4", False),
        ("contains", "2+2=4.", "4.0", True),
        ("contains", "10-4", "4", True),
        ("contains", "$1,200.00", "1200", True),
        ("contains", "about 1.5 kg", "1,5", True),
        ("contains", "It is 0.125", "0,125", True),
        ("contains", "It is 125", "0,125", False),
        ("contains", "It is .5", "0.5", True),
        ("contains", "It is 0.00001", "1e-05", True),
        ("contains", "We have 3,4,5.", "5", True),
        ("contains", "3.5% or -5%", "5%", False),
        ("contains", "$50.25", "$50", False),
        ("contains", "It costs $50.", "$50", True),
        ("contains", "It is a cat", "A", False),
        ("contains", "I think (B), not A.", "B", True),
        ("contains", "I think (B), not A.", "A", False),
        ("contains", "b.", "B", True),
        ("contains", "use C++ here", "c++", True),
        ("contains", "首都是北京。", "北京", True),
        ("exact", " yes.\n", "Yes", True),
        ("exact", "yes, no", "yes", False),
        ("exact", "4 or 5", "4", False),
        ("last_number", "3 + 15 = 18 eggs", "18", True),
        ("last_number", "18 - 3 = 15", "18", False),
        ("last_number", "none", "18", False),
    ],
)
def test_matching(method, reply, answer, expected):
    assert is_match(method, reply, [answer]) == expected


def arc_rows(model, count):
    labels = list("ABCD")
    return [
        {
            "question": row["prompt"],
            "choices": {"text": row["choices"], "label": labels},
            "answerKey": labels[row["choices"].index(row["answer"])],
        }
        for row in choice_rows(model, count, template="Question: {}\nAnswer:")
    ]


def test_a_stock_task_and_an_own_yaml_run_on_local_data(base, tmp_path):
    rows = arc_rows(base, 20)
    rows[0]["answerKey"] = "ABCDA"["ABCD".index(rows[0]["answerKey"]) + 1]
    data = write_rows(tmp_path / "data/ARC_Easy/Test.jsonl", rows)
    own = saved(
        tmp_path,
        "own.YML",
        "\ufeffTask: mine\r\ndataset_path: json\r\ndataset_kwargs: {data_files: {test: data/ARC_Easy/Test.jsonl}}\r\n"
        'test_split: test\r\noutput_type: multiple_choice\r\ndoc_to_text: "Question: {{question}}\\nAnswer:"\r\n'
        'doc_to_choice: "{{choices.text}}"\r\ndoc_to_target: "{{choices.label.index(answerKey)}}"\r\n',
    )
    assert evaluate(base, tasks=own).tasks[0].candidate.value == 95
    data.write_text("\ufeff" + data.read_text().replace("\n", "\r\n\r\n"))
    (task,) = evaluate(base, tasks="Arc_Easy", data_dir=tmp_path / "data").tasks
    assert (task.name, task.metric, task.candidate.value) == ("arc_easy", "acc", 95)


def test_gsm8k_has_one_prefix_and_one_filter(tmp_path):
    rows = [{"question": text, "answer": f"So it is.\n#### {index}"} for index, text in enumerate(phrases(9, 0))]
    write_rows(tmp_path / "gsm8k/test.jsonl", rows[:2])
    with pytest.raises(ConfigError, match=r"has no train\.jsonl"):
        load("gsm8k", tmp_path)
    write_rows(tmp_path / "gsm8k/train.jsonl", rows[2:])
    strict, flexible = load("gsm8k", tmp_path), load("gsm8k", tmp_path, filter="Flexible-Extract", num_fewshot=2)
    prompts = [strict.requests(index, None)[0].args[0] for index in (1, 0)]
    assert len({prompt.rpartition("Question:")[0] for prompt in prompts}) == 1
    assert (prompts[0].count("####"), flexible.requests(0, None)[0].args[0].count("####")) == (5, 2)
    for task, reply, score in [(strict, "#### 1", 1), (strict, "It is 1", 0), (flexible, "It is 1", 1)]:
        (request,) = task.requests(1, None)
        request.resps.append(reply)
        assert task.outcome(1, [request]).score == score


def test_tasks_that_cannot_be_told_apart_or_found(quiz, tmp_path, monkeypatch):
    # An index of all of lm-eval's tasks takes twelve seconds.
    arc = TaskManager(include_path=str(resources.files("lm_eval.tasks") / "arc"), include_defaults=False)
    monkeypatch.setattr(definitions, "_index", lambda: arc)
    copy = saved(tmp_path, "copy.jsonl", "\n".join(quiz.read_text().splitlines()[:99][::-1]))
    assert [len(task.order) for task in load_tasks([TaskSpec(copy), TaskSpec(quiz)], None, True)] == [99, 301]
    for other, message in [(quiz, "two tasks have the name quiz"), (copy, "copy has only items that quiz has too")]:
        with pytest.raises(ConfigError, match=message):
            load_tasks([TaskSpec(quiz), TaskSpec(other)], None, can_chat=True)
    with pytest.raises(ConfigError, match="did you mean acc_norm"):
        load(quiz, metric="acc-norm")
    with pytest.raises(ConfigError, match="did you mean arc_easy"):
        load("arc-easy")
    with pytest.raises(ConfigError, match="ai2_arc is a group of tasks"):
        load("ai2_arc", tmp_path)


def test_a_gate_file_reads_the_same_however_it_was_saved(tmp_path):
    clean = GateSettings.read(
        saved(tmp_path, "a.yaml", "tasks: [piqa, {name: gsm8k, max_items: 50}]\nmargin: 1.5\n"), {}
    )
    messy = "\ufeff# ours\r\n\r\nTasks:\r\n  - piqa;\r\n  -\r\n  - {Name: gsm8k, Max-Items: '50'}\r\nMARGIN: '1.5'\r\n"
    assert GateSettings.read(saved(tmp_path, "b.YML", messy), {}) == clean
    assert (clean.margin, clean.optional_tasks, clean.max_kl) == (1.5, [], 0.1)
    assert GateSettings.read(tmp_path / "a.yaml", {"margin": "3"}) == replace(clean, margin=3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("margin: 1,5", "margin .in points. must be a number"),
        ("margin: 2%", "margin .in points. must be a number"),
        ("margins: 2", "did you mean margin"),
        ("tasks: []", "from 1 to 64 tasks"),
        ("tasks: [{metric: acc}]", "a task's name"),
        ("tasks: [3]", "a task is a name"),
        ("version: 2", "this release reads version 1"),
    ],
)
def test_a_bad_gate_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        GateSettings.read(saved(tmp_path, "gate.yaml", content), {})


def test_the_presets():
    quick, default, strict = (GateSettings.read(name, {}) for name in ("quick", "default", "Strict"))
    assert default == GateSettings.read(None, {})
    assert [(preset.margin, preset.max_kl) for preset in (quick, default, strict)] == [(2, 0.1), (2, 0.1), (1, 0.02)]
    assert [[spec.name for spec in preset.optional_tasks] for preset in (quick, default)] == [[], ["gsm8k"]]


@pytest.mark.parametrize(
    ("name", "content", "prompt", "right"),
    [
        ("a.csv", "Question,Option A,Option B,Answer\nx,p,q,B\n", "x", "q"),
        ("a.csv", "prompt,a,b,c,answer\nx,O,A,B,B\ny,p,q,r,C\n", "x", "A"),
        ("a.csv", "prompt,a,b,c,answer\nx,O,A,B,B\ny,p,q,r,p\n", "x", "B"),
        ("a.jsonl", '{"prompt": "x", "options": ["CO", "Co"], "answer": "Co"}', "x", "Co"),
        ("a.jsonl", '{"input": "cat", "instruction": "In French:", "output": "chat"}', "In French:\n\ncat", "chat"),
        ("a.jsonl", '{"question": "Why?", "prompt": "Q: Why? A:", "answer": "so"}', "Q: Why? A:", "so"),
    ],
)
def test_other_usual_layouts(tmp_path, name, content, prompt, right):
    _, item = read_items(saved(tmp_path, name, content))[0]
    assert (item["prompt"], item["choices"][item["right"]] if "choices" in item else item["answers"][0]) == (
        prompt,
        right,
    )


def test_yes_or_no_can_be_guessed(tmp_path):
    rows = [{"prompt": text, "answer": ("Yes", "no", "yes")[index % 3]} for index, text in enumerate(phrases(30, 0))]
    assert load(write_rows(tmp_path / "a.jsonl", rows)).chance(range(30)) == 0.5


def test_a_metric_that_counts_errors_is_turned_round_and_own_data_beats_the_folder(tmp_path):
    write_rows(tmp_path / "errors/test.jsonl", [{"text": "other"}] * 3)
    write_rows(tmp_path / "own.jsonl", [{"text": "a"}])
    (tmp_path / "scoring.py").write_text("def score(doc, replies):\n    return {'wrong': replies[0] != doc['text']}\n")
    definition = (
        "task: errors\ndataset_path: json\ndataset_kwargs: {data_files: {test: own.jsonl}}\ntest_split: test\n"
        "doc_to_text: text\ndoc_to_target: text\nprocess_results: !function scoring.score\nmetric_list:\n"
        "- {metric: bleu, aggregation: mean, higher_is_better: true}\n"
        "- {metric: wrong, aggregation: mean, higher_is_better: false}\n"
    )
    task = load(saved(tmp_path, "errors.yaml", definition), tmp_path)
    assert (task.metric, task.order) == ("wrong", [0])
    for reply, score in [("a", 1), ("b", 0)]:
        (request,) = task.requests(0, None)
        request.resps.append(reply)
        assert task.outcome(0, [request]).score == score


def test_generated_answers_go_through_the_chat_template_unless_told_otherwise(tmp_path):
    for split in ("train", "test"):
        write_rows(
            tmp_path / f"gsm8k/{split}.jsonl", [{"question": text, "answer": "#### 1"} for text in phrases(6, 0)]
        )
    cases = [(None, True), (None, False), (False, True)]
    tasks = [load_tasks([TaskSpec("gsm8k", chat=chat)], str(tmp_path), can_chat)[0] for chat, can_chat in cases]
    assert [task.is_chat for task in tasks] == [True, False, False]
