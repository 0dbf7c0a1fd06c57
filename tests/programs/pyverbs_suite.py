"""Runs the vendor-neutral files of rdma-core's test suite, as python3-pyverbs installs them.

Usage: /usr/bin/python3 pyverbs_suite.py DEVICE RESULT_FILE

Each test gets a process of its own, so that a crash or a hang is that test's result,
and a random seed of its own, so that both providers meet the same values.
RESULT_FILE gets a JSON object: test name -> [passed | skipped | failed, reason].
"""

import gzip
import json
import multiprocessing
import random
import re
import sys
import tempfile
import unittest
from pathlib import Path

SUITE = Path("/usr/share/doc/rdma-core/tests")
VENDOR_FILES = re.compile(r"test_(mlx5|efa|cuda)")
HANG_SECONDS = 200


def unpack(folder):
    if not SUITE.is_dir():
        sys.exit(f"{SUITE} is missing: install python3-pyverbs, with its documentation")
    package = folder / "tests"
    package.mkdir()
    for file in SUITE.glob("*.py*"):
        if not VENDOR_FILES.match(file.name):
            text = file.read_bytes()
            text = gzip.decompress(text) if file.suffix == ".gz" else text
            (package / file.name.removesuffix(".gz")).write_bytes(text)
    sys.path[:0] = [str(folder), str(package)]


def cases(suite):
    for member in suite:
        if isinstance(member, unittest.TestSuite):
            yield from cases(member)
        else:
            yield member


def run_here(case, pipe):
    random.seed(case.id())
    result = unittest.TestResult()
    case.run(result)
    if not result.wasSuccessful():
        traceback = (result.errors + result.failures)[0][1]
        print(case.id(), traceback, file=sys.stderr)
        pipe.send(["failed", traceback.strip().splitlines()[-1]])
    elif result.skipped:
        pipe.send(["skipped", result.skipped[0][1]])
    else:
        pipe.send(["passed", ""])


def run_apart(case):
    forking = multiprocessing.get_context("fork")
    reader, writer = forking.Pipe(duplex=False)
    process = forking.Process(target=run_here, args=(case, writer))
    process.start()
    process.join(HANG_SECONDS)
    if process.is_alive():
        process.kill()
        process.join()
        return ["failed", "it hangs"]
    if process.exitcode != 0:
        return ["failed", f"its process ended with {process.exitcode}"]
    return reader.recv()


def main(device, result_file):
    with tempfile.TemporaryDirectory() as folder:
        unpack(Path(folder))
        sys.argv[1:] = ["--dev", device]
        __import__("args_parser").parser.parse_args()
        suite = unittest.defaultTestLoader.loadTestsFromModule(__import__("tests"))
        results = {case.id().removeprefix("tests."): run_apart(case) for case in cases(suite)}
    Path(result_file).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
