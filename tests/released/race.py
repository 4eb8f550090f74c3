"""Times this build against an earlier release: `python tests/released/race.py OTHER_PYTHON MODEL [SETTING=VALUE ...]`.

Each runs its engine in a process of its own. They take turns of half a second, so that a machine whose speed wanders
treats them alike.
"""

import argparse
import importlib
import subprocess
import sys
import time

TURN_SECONDS = 0.5


def run_steps(target, workload):
    """Yields the tokens of each step."""
    target.forget_prefixes()
    unsent, running = [target.request(messages, workload) for messages in reversed(workload.prompts)], 0
    while unsent or running:
        while unsent and running < workload.concurrency:
            target.engine.add(unsent.pop())
            running += 1
        updates = target.engine.step()
        running -= sum(update.finish_reason is not None for update in updates)
        yield sum(len(update.tokens) for update in updates)


def serve_turns(model, *settings):
    """Runs a turn for each line that names a workload. It prints the seconds, the tokens, and whether it ended."""
    import torch

    from specserve.bench.engine_target import EngineTarget
    from specserve.bench.workloads import standard_workload

    # MKL's first vector call can be inexact if several threads make it, and release 5a4de60 then gives other replies.
    torch.ones(1).cos()
    config = importlib.import_module("specserve.bench.engine_target").EngineConfig  # its module differs by release
    target = EngineTarget(config.from_settings({"model": model, **dict(one.split("=") for one in settings)}))
    steps = None
    print("ready", flush=True)
    for line in sys.stdin:
        steps = steps or run_steps(target, standard_workload(line.strip()))
        started, tokens = time.perf_counter(), 0
        for count in steps:
            tokens += count
            if time.perf_counter() - started > TURN_SECONDS:
                break
        else:
            steps = None
        print(time.perf_counter() - started, tokens, int(steps is None), flush=True)


def race(workers, workload):
    """Tokens a second for each."""
    seconds, tokens, unfinished = [0.0, 0.0], [0, 0], {0, 1}
    while unfinished:
        turn = min(unfinished, key=seconds.__getitem__)
        print(workload, file=workers[turn].stdin, flush=True)
        spent, gained, has_ended = map(float, workers[turn].stdout.readline().split())
        seconds[turn] += spent
        tokens[turn] += gained
        unfinished -= {turn} if has_ended else set()
    return [count / spent for count, spent in zip(tokens, seconds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_python")
    parser.add_argument("model")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--workloads", nargs="+", default=["chat", "edit", "load"])
    given, workers = parser.parse_args(), []
    for python in (given.other_python, sys.executable):  # one after the other, since each times itself as it starts
        command = [python, __file__, "--worker", given.model, *given.settings]
        workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        workers[-1].stdout.readline()
    for workload in given.workloads:
        other, own = race(workers, workload)
        print(f"{workload:<8}other {other:8.2f}  this {own:8.2f} tokens/s  {own / other:.3f}x", flush=True)
    for worker in workers:
        worker.communicate()


if __name__ == "__main__":
    serve_turns(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
