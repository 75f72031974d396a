import json
import subprocess

import pytest


@pytest.fixture(scope="session")
def probe(build_folder):
    """Asks grammar_probe to draw `count` values of a schema, and whether it allows `texts`."""
    program = build_folder / "tests" / "grammar" / "grammar_probe"
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(schema, **fields):
            request = {"count": 0, "seed": 0, "texts": [], "strict": True, **fields}
            process.stdin.write(json.dumps({**request, "schema": json.dumps(schema)}).encode())
            process.stdin.write(b"\n")
            process.stdin.flush()
            line = process.stdout.readline()
            assert line, f"grammar_probe died with status {process.wait()}"
            return json.loads(line)

        yield call
