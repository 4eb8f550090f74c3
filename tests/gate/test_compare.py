import json
import shutil
from dataclasses import replace
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from specserve import ConfigError, compare, evaluate
from specserve.config import EngineConfig
from specserve_eval.record import RECORD_FILE
from specserve_eval.reports import html, junit, markdown, tables
from specserve_eval.results import ChangedAnswer
from specserve_eval.variant_names import read_variant
from tests.gate.conftest import run
from tests.support.browsers import QUIET_BROWSER, needs_browser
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
    ended = run("compare", base, damaged, "KV-cache-dtype=fp8", *options, "--margin", 1)
    assert ended.exit_code == 0, ended.output
    turns = [line.split("Timing ")[1].split(",")[0] for line in ended.stderr.splitlines() if "Timing " in line]
    assert turns == ["base", "damaged", "kv-cache-dtype=fp8", "kv-cache-dtype=fp8", "damaged", "base"]
    assert ended.stdout.splitlines()[-1] == "No variant passes; keep base."
    assert json.loads((tmp_path / "a.json").read_text())["fastest_passing"] == {"mine.txt": None}
    for name in ("specserve-report.html", "a.md"):
        assert "No variant passes; keep base." in (tmp_path / name).read_text()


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

        cells = page.locator("details").first.locator("td")
        assert not cells.first.is_visible()
        page.locator("summary").first.click()
        assert cells.first.is_visible()
        assert [cells.nth(index).text_content() for index in (0, 2, 3)] == [HOSTILE, "fine", HOSTILE]
        for width in (1200, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
