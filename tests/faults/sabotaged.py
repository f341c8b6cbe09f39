"""The app, with the guarantee that the file `sabotage` names broken on purpose."""

import logging
from pathlib import Path

from tidegate import Park
from tidegate.runtime.intake import Intake

from .app import app

(handler,) = app.handlers
deliver = Intake.deliver


def settle_on_delivery(intake, messages, lane=None):
    for message in messages:
        intake.holding.assignment.settle(message)
    deliver(intake, messages, lane)


async def park_every_failure(ctx, call_next):
    try:
        await call_next()
    except ValueError:
        raise Park from None


match Path("sabotage").read_text():
    case "Nothing lost":
        Intake.deliver = settle_on_delivery
    case "Key order":
        handler.order_by = None
    case "Bounded":
        app.configure = lambda *_, configure=app.configure, **__: configure(buffer_bytes=1 << 30)
    case "Fair":
        handler.tenant = None
    case "No false blame":
        app.middleware(park_every_failure)
    case "Recovers":
        app.signal("stuck", lambda: 1, critical=0.5, every=0.05)
    case "Explains":
        logging.getLogger("tidegate").addFilter(lambda record: "deferred" not in record.getMessage())
