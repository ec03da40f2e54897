"""The `perdure` command."""

from cyclopts import App

app = App(name="perdure", help="Durable workflows: run, see and steer them.")
app.command("perdure.console.demo:demo", name="demo")
app.command("perdure.console.simulate:app", name="sim")
app.command("perdure.console.check:check", name="check")


def main() -> None:
    app()
