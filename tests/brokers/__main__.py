"""Runs both brokers until interrupted, so that many test runs can share them."""

import contextlib
import shlex
import signal
import sys
import time

from . import BROKERS, BrokerFailed, BrokerUnavailable, running


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
            for name, broker in BROKERS.items():
                url = stack.enter_context(running(name))
                print(f"export {broker.variable}={shlex.quote(url)}", flush=True)
            print("Paste these lines into the shell that runs the tests. Ctrl-C stops.", file=sys.stderr)
            while True:
                time.sleep(3600)
    except (BrokerFailed, BrokerUnavailable) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
