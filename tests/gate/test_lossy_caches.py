"""KV compression and an FP8 cache before the gate."""

from types import SimpleNamespace

import pytest

from specserve import GateError, evaluate
from specserve.config.engine import EngineConfig
from specserve.models.checkpoint import Checkpoint
from specserve_eval import compression_table, guard_text
from specserve_eval.admission import admit
from specserve_eval.lm import SpecserveLM
from specserve_eval.rule import POOLED, Rule
from specserve_eval.statistics import Tally
from specserve_eval.tasks import retrieval

COMPRESSED = {"kv_compression": "snapkv", "kv_budget": 64}


def test_a_pass_holds_only_for_its_compression_and_the_guards_see_tokens_evicted(base, small_gate, tmp_path):
    record = str(tmp_path / "record.json")
    result = evaluate(base, gate=small_gate, record=record, max_kl=100, max_length_change=1000, **COMPRESSED)
    assert (result.verdict, result.plan["long_document_tokens"]) == ("PASS", 256)
    assert result.guards[0].estimate.low > 0.001
    assert admit(EngineConfig(str(base), **COMPRESSED), record, None).plan
    with pytest.raises(GateError, match=r"(?s)was snapkv to 64 tokens and is now h2o to 64.*--kv-budget 64"):
        admit(EngineConfig(str(base), kv_compression="h2o", kv_budget=64), record, None)
    with pytest.raises(GateError, match="too short to judge"):
        evaluate(base, gate=small_gate, record=record, max_model_len=100, **COMPRESSED)


def test_a_lossy_cache_brings_in_retrieval_unless_the_baseline_cannot_do_it(base, small_gate, tmp_path):
    settings = {"gate": small_gate, "record": tmp_path / "record.json", "long_document_tokens": 512, "max_items": 60}
    assert list(evaluate(base, kv_cache_dtype="fp8", **settings).plan["left_out"]) == ["retrieval"]
    assert evaluate(base, quantization="int8", **settings).plan["left_out"] == {}


def test_each_question_is_answered_once_in_a_text_of_the_asked_length(smol_135m):
    tokenizer = Checkpoint(smol_135m).tokenizer
    rows = retrieval.items(guard_text.passages(), tokenizer, 3000)
    assert len({row["text"] for row in rows}) == 320
    for row in rows[::9]:
        assert 2700 < len(tokenizer.encode(row["text"] + row["answer"], True)) <= 3000
        assert row["text"].count(row["text"].rpartition("Answer: ")[2] + row["answer"]) == 1


def test_keeping_only_the_latest_tokens_fails_retrieval(smol_135m):
    rows = retrieval.items(guard_text.passages(), Checkpoint(smol_135m).tokenizer, 512)[:10]

    def found(**settings):
        model = SpecserveLM(smol_135m, use_tqdm=False, **settings)
        asked = [SimpleNamespace(args=(row["text"], row["answer"])) for row in rows]
        return sum(is_greedy for _, is_greedy in model.loglikelihood(asked))

    assert found() >= found(kv_compression="recent", kv_budget=128) + 3


def test_the_table_has_a_row_for_each_method(base, tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text(" ".join(guard_text.passages() * 2))
    sizes = "--prompt 440 --budget 110 --scored 60 --windows 1 --questions 1 --pool-mib 1"
    compression_table.main([str(base), str(text), *sizes.split()])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert len({perplexity for *_, perplexity in rows}) == 4
    assert all(int(row[1]) > int(rows[0][1]) for row in rows[1:])


@pytest.mark.parametrize(("lost", "verdict"), [(17, "PASS"), (70, "FAIL")])
def test_optional_retrieval_lets_a_small_loss_pass_and_fails_a_cache_that_forgets(lost, verdict):
    rule = Rule(["arc_easy", "retrieval"], 0.02, least_margins={"retrieval": 0.1})
    assert [rule.tests[name].margin for name in ("arc_easy", "retrieval", POOLED)] == [0.04, 0.1, 0.02]
    assert rule.look({"arc_easy": Tally(2376, 40, 40), "retrieval": Tally(320, 6, lost)}, is_last=True) == verdict


def test_the_questions_on_one_text_are_asked_together(base, small_gate, tmp_path, monkeypatch):
    asked, score = [], SpecserveLM.loglikelihood
    monkeypatch.setattr(SpecserveLM, "loglikelihood", lambda lm, some: asked.extend(some) or score(lm, some))
    evaluate(base, tasks=["retrieval"], long_document_tokens=512, max_items=1)
    assert len(asked) == 10 and len({one.args[0].partition("Question:")[0] for one in asked}) == 1
