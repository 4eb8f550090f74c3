import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from itertools import combinations, pairwise
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from specserve import LLM, ConfigError, SamplingParams, compare, evaluate
from specserve.config.engine import EngineConfig
from specserve_eval import findings
from specserve_eval.record import RECORD_FILE
from specserve_eval.reports import html, junit, markdown, tables
from specserve_eval.results import ChangedAnswer, Estimate, GuardResult, Verdict
from specserve_eval.variant_names import read_variant
from tests.gate.conftest import run
from tests.support.browsers import QUIET_BROWSER, needs_browser, off_screen, open_page
from tests.support.quizzes import phrases, write_rows
from tests.support.tiny_models import edit_tensors, linked_copy

HOSTILE = '</td><script>document.title = "run"</script><img src=x onerror="alert(1)"> | [a](b) @all \x01 {{ 7 * 7 }}'


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "mine.txt"
    path.write_text("red green blue\nthe lazy dog\n")
    return path


@pytest.fixture(scope="module")
def comparison(base, _int8, small_gate, prompts, tmp_path_factory):
    broken = linked_copy(base, tmp_path_factory.mktemp("models") / "broken")
    edit_tensors(broken, lambda tensors: tensors["lm_head.weight"].neg_())
    variants = [_int8, broken, {"name": HOSTILE, "kv_cache_dtype": "fp8"}]
    settings = {"rounds": 2, "hourly_price": 3.6, "max_items": 200, "spec_model": _int8, "spec_tokens": 2}
    return compare(base, variants, gate=small_gate, prompts=prompts, use_cache=False, **settings)


def test_variants_are_scored_on_all_the_same_items(comparison, _int8, small_gate, tmp_path):
    good, broken, _ = comparison.variants
    assert [variant.gate.tasks[0].items for variant in comparison.variants] == [200] * 3
    assert (good.gate.verdict, broken.gate.verdict) == ("PASS", "FAIL")
    assert sum(change.difference for change in broken.changed) == -broken.gate.tasks[0].lost < -150
    assert all(change.baseline == change.expected != change.candidate for change in broken.changed)
    assert not (_int8 / RECORD_FILE).exists()
    alone = evaluate(_int8, gate=small_gate, max_items=200, record=tmp_path)
    assert (alone.plan, alone.guards) == (good.gate.plan, good.gate.guards)


def test_memory_speed_and_cost(comparison):
    baseline, (good, broken, fp8) = comparison.baseline, comparison.variants
    assert good.weight_bytes < baseline.weight_bytes == fp8.weight_bytes
    assert 2 * fp8.kv_bytes_per_token == baseline.kv_bytes_per_token == good.kv_bytes_per_token
    (speed,) = good.speeds
    assert speed.tokens_per_second == pytest.approx(sum(speed.rounds) / 2)
    assert speed.cost_per_million_tokens == pytest.approx(1000 / speed.tokens_per_second)
    assert 0 < speed.ttft_p50 < speed.latency_p99
    assert broken.speeds[0].draft_acceptance < 0.5 < speed.draft_acceptance
    passing = {one.name: one.speeds[0].tokens_per_second for one in comparison.variants if one.gate.verdict == "PASS"}
    assert comparison.fastest_passing == {"mine.txt": max(passing, key=passing.get)}


def test_the_command_times_in_turns_and_writes_its_report(base, damaged, small_gate, prompts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = [
        "--gate",
        small_gate,
        "--prompts",
        prompts,
        "--rounds",
        2,
        "--max-items",
        50,
        "-o",
        "a.json",
        "-o",
        "a.md",
    ]
    monkeypatch.setattr(sys, "argv", ["/bin/specserve", "compare", "my model"])
    ended = run("compare", base, damaged, "KV-cache-dtype=fp8", *options, "--margin", 1)
    assert ended.exit_code == 0, ended.output
    turns = [line.split("Timing ")[1].split(",")[0] for line in ended.stderr.splitlines() if "Timing " in line]
    assert turns == ["base", "damaged", "kv-cache-dtype=fp8", "kv-cache-dtype=fp8", "damaged", "base"]
    assert ended.stdout.splitlines()[-1] == "No variant passes; keep base."
    assert json.loads((tmp_path / "a.json").read_text())["fastest_passing"] == {"mine.txt": None}
    for name in ("specserve-report.html", "a.md"):
        assert "No variant passes; keep base." in (tmp_path / name).read_text()
    page = (tmp_path / "specserve-report.html").read_text()
    assert "specserve compare &#39;my model&#39;" in page
    assert (datetime.now(UTC) - datetime.fromisoformat(re.search('datetime="(.*?)"', page)[1])).total_seconds() < 600


def test_a_loglikelihood_item_shows_what_each_model_would_write(base, damaged, small_gate, prompts, tmp_path):
    def written(model):
        outputs = LLM(str(model)).generate(texts, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        return dict(zip(texts, (output.outputs[0].text for output in outputs), strict=True))

    texts = phrases(600, seed=1)
    right, wrong = written(base), written(damaged)
    rows = [{"text": text, "word": word} for text, word in right.items() if re.fullmatch(r" \w+", word, re.ASCII)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    (tmp_path / "task.yaml").write_text(
        f"task: last_word\ndataset_path: json\ndataset_kwargs: {{data_files: {{test: {data}}}}}\n"
        "test_split: test\noutput_type: loglikelihood\ndoc_to_text: text\ndoc_to_target: word\n"
    )
    found = compare(base, damaged, gate=small_gate, tasks=[tmp_path / "task.yaml"], prompts=prompts, rounds=1)
    changed = found.variants[0].changed
    assert len(changed) > 3
    assert all((one.baseline, one.candidate) == (right[one.prompt], wrong[one.prompt]) for one in changed)


def test_figures_that_seem_to_contradict_the_verdict_are_explained(comparison):
    guard = GuardResult("answer length", Estimate(16, -2, 35), 10, "% change", Verdict.PASS)
    assert findings.reasons(Verdict.PASS, [], [guard])[1].endswith("-2 to +35, is not wholly past the limit.")
    assert findings.reasons(Verdict.PASS, [], [replace(guard, limit=20)]) == ["No guard tripped."]
    task = replace(comparison.variants[0].gate.tasks[0], verdict=Verdict.INCONCLUSIVE, margin=2, items_to_decide=95)
    for difference, likely in ((-9, "FAIL"), (-1, "PASS")):
        open_task = replace(task, difference=Estimate(difference, -20, 5))
        assert f"about 95 would probably give a {likely}" in findings.reasons(task.verdict, [open_task], [])[0]


def test_how_a_variant_is_named(tmp_path):
    shared, odd = EngineConfig("org/base", revision="v2", threads=1), tmp_path / "a,b=c"
    odd.mkdir()
    assert read_variant("kv-cache-dtype=fp8", shared) == ("kv-cache-dtype=fp8", replace(shared, kv_cache_dtype="fp8"))
    assert read_variant(odd, shared) == ("a,b=c", replace(shared, model=str(odd), revision=None))
    name, config = read_variant("out/w4/, quantize-activations=Off, name=W4A16", shared)
    assert (name, config.model, config.quantize_activations, config.threads) == ("W4A16", "out/w4/", False, 1)
    for words, message in [("w4,fp8", "where setting=value belongs"), ("w4,kv=fp8", "setting of a variant 'kv'")]:
        with pytest.raises(ConfigError, match=message):
            read_variant(words, shared)


def test_names_stay_text_in_markdown_and_xml(comparison):
    gate = comparison.variants[1].gate
    named = replace(gate, tasks=[replace(gate.tasks[0], name=HOSTILE)], reasons=[HOSTILE])
    assert ElementTree.fromstring(junit.of_gate(named)).findall(".//testcase")[1].get("name") == HOSTILE.replace(
        "\x01", "\ufffd"
    )
    for text in (markdown.of_gate(named), markdown.of_comparison(comparison)):
        assert "\\<script\\>" in text
        assert not any(
            markup in text for markup in ("<script>", '<img src=x onerror="alert(1)">', "](", "@all", " | [a")
        )


@needs_browser
def test_the_report_in_a_browser(comparison, tmp_path):
    first = replace(comparison.variants[0], changed=[ChangedAnswer(HOSTILE, HOSTILE, "x" * 5000, "fine", HOSTILE, -1)])
    path = tmp_path / "report.html"
    path.write_text(html.of_comparison(replace(comparison, variants=[first, *comparison.variants[1:]])))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_BROWSER).new_page()
        fetched, complaints = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", complaints.append)
        page.goto(path.as_uri())
        assert (fetched, complaints, page.title()) == ([path.as_uri()], [], "base and its variants")
        assert page.locator("script, img").count() == 0
        assert page.locator("#conclusion > p").all_text_contents() == tables.conclusions(comparison)

        chart, marks = page.locator(".scatter").bounding_box(), page.locator(".scatter .mark").all()
        boxes = [mark.bounding_box() for mark in marks]
        speeds = [model.speeds[0].tokens_per_second for model in (comparison.baseline, *comparison.variants)]
        centres = [box["x"] + box["width"] / 2 for box in boxes]
        assert all(a <= b + 1 for (_, a), (_, b) in pairwise(sorted(zip(speeds, centres, strict=True))))
        assert boxes[1]["y"] < page.locator(".scatter .margin").bounding_box()["y"] < boxes[2]["y"]
        for box in (label.bounding_box() for label in page.locator(".scatter .label").all()):
            assert chart["x"] <= box["x"] < box["x"] + box["width"] <= chart["x"] + chart["width"]

        margin = page.locator("#differences .margin").bounding_box()["x"]
        passing, failing, _ = (bar.bounding_box() for bar in page.locator("#differences .interval").all())
        assert failing["x"] + failing["width"] < margin < passing["x"]

        cells = page.locator(".answers").first.locator("td")
        assert not cells.first.is_visible()
        page.locator("summary").first.click()
        assert cells.first.is_visible()
        assert [cells.nth(index).text_content() for index in (0, 2, 3)] == [HOSTILE, "fine", HOSTILE]
        for width in (1200, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.fixture(scope="module")
def crowded_report(comparison, tmp_path_factory):
    """Eight variants on one spot, with long names that differ at the start or in the middle."""
    names = [f"{start}-SmolLM2-360M-{middle}-Instruct-quantized" for start in ("awq", "gptq") for middle in "abcd"]
    change = ChangedAnswer("quiz", f"Opening {'word ' * 900}Question?", "Expected.", "Before.", "After.", -1)
    variants = [replace(comparison.variants[0], name=name, changed=[change]) for name in names]
    path = tmp_path_factory.mktemp("report") / "report.html"
    path.write_text(html.of_comparison(replace(comparison, variants=variants, fastest_passing={"mine.txt": names[0]})))
    return path


@needs_browser
def test_on_a_phone_nothing_is_off_screen_and_labels_can_be_told_apart(crowded_report):
    with open_page(crowded_report.as_uri(), width=390) as (page, _):
        page.locator("summary").first.click()
        assert off_screen(page, "td, th, text, .mark") == []
        labels = page.locator(".scatter .label").all()
        assert len({label.text_content() for label in labels}) == 9
        for one, other in combinations(
            [
                label.evaluate("one => { const box = one.getBBox(); return [box.x, box.y, box.width, box.height] }")
                for label in labels
            ],
            2,
        ):
            assert any(
                one[axis] + one[axis + 2] <= other[axis] or other[axis] + other[axis + 2] <= one[axis]
                for axis in (0, 1)
            )


@needs_browser
@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext on PATH")
def test_all_of_the_report_prints_on_a4(crowded_report):
    with open_page(crowded_report.as_uri()) as (page, _):
        shown = page.locator("td").all_text_contents()
        printed = subprocess.run(
            ["pdftotext", "-raw", "-", "-"], input=page.pdf(format="A4"), capture_output=True, check=True
        )
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 688, "height": 1000})  # A4 within its margins
        assert off_screen(page, "td, th, text") == []
    words = Counter(printed.stdout.decode().split())
    assert not Counter(" ".join(shown).split()) - words
    assert words["Opening"] == words["Question?"] == words["After."] == 8
