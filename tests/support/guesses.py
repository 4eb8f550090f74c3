"""What a draft head computes inside the running engine."""

from tests.support.engines import Rig, SecondThoughts


def guesses_in_the_engine(target, **settings):
    """([committed, drafted], logits) for each guess: on branches, after rows were moved, and after a cache hit."""
    second, prompt, reply = SecondThoughts(), list(range(30, 49)), {"max_tokens": 14, "ignore_eos": True}
    second.script = Rig(target, dtype="float32", spec_method="none").one(prompt, **reply).tokens
    settings |= {"speculative_config": {"quantization": "none"}}
    rig = Rig(target, drafters=[second], dtype="float32", block_size=8, **settings).with_free_tokens()
    drafter, moved, seen = rig.engine.speculator.model, rig.count_moves(), []
    runner, grows_trees = drafter.runner, drafter.name != "dflash"
    after_logits = drafter.grow if grows_trees else drafter.samplers[0]

    def path(node):
        nodes = runner.state.nodes.on_host[0]
        return [*path(nodes["parent"][node]), int(nodes["token"][node])] if node else []

    def note():
        logits, committed = runner._heads[0][1].live.clone(), list(rig.engine.scheduler.running.all()[0].tokens)
        questions = [[committed, path(node)] for node in runner.batch.output_records.on_host["node"][: len(logits)]]
        if grows_trees:
            seen.extend(zip(questions, logits[:, None], strict=True))
        elif len(logits) == 4 + runner.config.sample_from_anchor:  # a whole block
            seen.append((questions[0], logits))
        after_logits()

    drafter.grow, drafter.samplers = note, [note]
    drafter._rare = None  # so it never takes the short head
    rig.one(prompt, **reply)
    assert rig.one([*prompt[:16], 7, 8], **reply).num_cached == 16
    assert moved
    return seen[:: 1 + len(seen) // 25]
