"""The host's time for a step here and in release 5a4de60: `python tests/released/host_race.py RELEASE_PYTHON`.

The two take turns at short measurements, so that a machine whose speed wanders treats them alike.
"""

import argparse
import logging
import subprocess
import sys
from importlib import import_module
from statistics import median

CASES = [(mode, requests) for mode in ("plain", "eagle3", "lookup") for requests in (1, 32, 128, 256)]
CONTEXT, STEPS = 512, 32


def serve_turns(module):
    logging.disable(logging.WARNING)
    for line in sys.stdin:
        mode, requests = line.split()
        print(import_module(module).measure(mode, int(requests), CONTEXT, STEPS)[0], flush=True)


def take_turn(worker, mode, requests):
    print(mode, requests, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release_python")
    builds = [
        (parser.parse_args().release_python, "host_table_5a4de60"),
        (sys.executable, "specserve.bench.host_table"),
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([python, __file__, "--worker", module], **pipes) for python, module in builds]
    for mode, requests in CASES:
        pairs = [[take_turn(worker, mode, requests) for worker in workers] for _ in range(25 if requests == 1 else 3)]
        release, own = map(median, zip(*pairs, strict=True))
        ratio = median(own / release for release, own in pairs)
        print(f"{mode:<8}{requests:>4} requests  release {release:7.2f}  this {own:6.2f} ms  {ratio:.3f}x", flush=True)
    for worker in workers:
        worker.communicate()


if __name__ == "__main__":
    serve_turns(sys.argv[2]) if sys.argv[1:2] == ["--worker"] else main()
