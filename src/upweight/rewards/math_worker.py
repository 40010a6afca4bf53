"""The process in which math-verify runs. It answers each JSON line of input with one of output.

SymPy can spend hours on one answer, inside a single C call. math-verify's own limit is a signal,
which cannot interrupt that and works only on the main thread. So this process ends itself instead.
"""

import faulthandler
import json
import sys


def serve(seconds: float) -> None:
    from math_verify import parse, verify

    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        text, gold = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)
        wanted = parse(gold, parsing_timeout=0) or parse(f"${gold}$", parsing_timeout=0)
        equal = verify(wanted, parse(text, parsing_timeout=0), timeout_seconds=0)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(equal if wanted else None), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
