"""The app that the commands are tried on. `SHOP` names its source, and a file for the bodies it handles."""

import os

from tidegate import App, Park

source, handled = os.environ["SHOP"].split(" ", 1)
app = App(grace=1)
db = app.dependency("db")
print("The shop is loading")


@app.handler(source, uses=db, tenant="header:tenant", order_by="header:order")
async def ship(body: bytes) -> None:
    if body.startswith(b"bad"):
        raise Park(body.decode(errors="replace"))
    with open(handled, "ab") as file:  # noqa: ASYNC230
        file.write(body + b"\n")
