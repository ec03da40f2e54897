"""A synchronous Flask app. A sign-up mails a link, reminds once, and opens the account when it is confirmed.

Run it with `flask --app examples.signups run`.
"""

import atexit
import contextlib
from datetime import timedelta

from flask import Flask, abort, request
from flask.typing import ResponseReturnValue

from perdure import BlockingRuntime, Hook, Invalid, NotFound, WaitTimeout, step, workflow


@step
def mail(address: str, text: str) -> None:
    """A plain function runs in a thread, so smtplib or an ORM may block here."""
    print(f"To {address!r}: {text}", flush=True)


@workflow
async def signup(address: str) -> str:
    async with Hook() as hook:
        for opening in ("Please", "Last call:"):
            await mail(address, f"{opening} confirm at /confirmations/{hook.token}")
            with contextlib.suppress(WaitTimeout):
                await hook.receive(timeout=timedelta(days=1))
                break
        else:
            return "lapsed"
    await mail(address, "Welcome")
    return "confirmed"


def make_app(rt: BlockingRuntime) -> Flask:
    app = Flask(__name__)
    app.register_error_handler(NotFound, lambda error: ({"detail": str(error)}, 404))
    app.register_error_handler(Invalid, lambda error: ({"detail": str(error)}, 400))

    @app.post("/signups")
    def begin() -> ResponseReturnValue:
        address = request.form["address"]
        if "@" not in address:
            abort(400, "address must be an email address")
        # While a sign-up is open, its key makes a second request find it, and send no second mail.
        run = rt.start(signup.options(key=address), address)
        return {"id": run.id}, 202 if run.created else 200

    @app.get("/signups/<id>")
    def show(id: str) -> ResponseReturnValue:
        run = rt.get(id, of=signup)
        status = run.info().status
        return {"status": run.result() if status == "completed" else status}

    @app.post("/confirmations/<token>")
    def confirm(token: str) -> ResponseReturnValue:
        run = rt.deliver(token)
        try:
            return {"status": run.result(timeout=5)}
        except TimeoutError:
            return {"id": run.id}, 202  # only this request gives up; the run goes on

    return app


def create_app() -> Flask:
    """Opens one runtime for the life of the process. A forking server must call this after its fork."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return make_app(stack.enter_context(BlockingRuntime([signup])))
