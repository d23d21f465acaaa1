"""The sandbox's entry point: serves the exchange protocol for Python models."""

import json
import os
import sys
import traceback

from skerry.guest import exchange
from skerry.guest.worker import ModelWorker


def main() -> None:
    # Redirect stdout to stderr, so that the model's output cannot corrupt the replies.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    worker = ModelWorker()
    for line in requests:
        header = json.loads(line)
        try:
            value, arrays = worker.handle_request(
                header, exchange.read_arrays(requests, header["arrays"])
            )
            exchange.write_message(replies, {"value": value}, arrays)
        except Exception as error:
            traceback.print_exc()
            sys.stderr.flush()
            is_out_of_memory = isinstance(error, MemoryError) or "allocate memory" in str(error)
            exchange.write_message(
                replies, {"error": "memory" if is_out_of_memory else "error"}, {}
            )


if __name__ == "__main__":
    main()
