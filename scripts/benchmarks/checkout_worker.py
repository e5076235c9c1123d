"""Decodes for against_commit.py, with whichever checkout of specalign is on PYTHONPATH.

It reads one JSON command a line, and answers each with one line. It uses only the public API, which every commit has.
"""

import gc
import json
import os
import sys
import time

import specalign


def main() -> None:
    # Whatever a library prints goes to stderr, so that it cannot be taken for a reply.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    decoder = None
    reply: dict[str, object]
    for line in sys.stdin:
        command = json.loads(line)
        if command["name"] == "load":
            decoder = None
            gc.collect()
            decoder = specalign.SpeculativeDecoder.from_pretrained(**command["arguments"])
            reply = {"package": specalign.__file__, "kernel_path": decoder.kernel_path}
        else:
            assert decoder is not None
            start_time = time.perf_counter()
            result = decoder.generate(**command["arguments"])
            seconds = time.perf_counter() - start_time
            reply = {"token_ids": result.token_ids, "tokens_per_second": result.tokens_per_second, "seconds": seconds}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
