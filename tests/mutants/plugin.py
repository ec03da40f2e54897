"""The pytest plugin of a copy's test runs. `$PERDURE_MUTANTS` names the folder of its orders and its report.

With no tests in its orders it surveys: it notes each quick test's time, and the lines that the test runs.
Otherwise it runs just those tests, and the process ends at the first failure.
"""

import faulthandler
import importlib.util
import json
import os
import re
from pathlib import Path

import coverage
from pytest import ExitCode, UsageError, hookimpl

FOLDER = Path(os.environ["PERDURE_MUTANTS"])
ORDERS = json.loads((FOLDER / "orders.json").read_text())
SURVEYING = ORDERS["tests"] is None
COLLECTING = 60
"""Seconds for importing the tests."""

_hang = (FOLDER / "hang").open("w")
_seconds, _failed = {}, set()
_tracer = coverage.Coverage(data_file=None, config_file=False, include=ORDERS["include"])
_tracer.set_option("run:core", "ctrace")  # Python 3.14's default cannot tell one test's lines from another's
_tracer.set_option("run:disable_warnings", ["no-data-collected"])  # some tests only start other processes


def _report(**facts):
    (FOLDER / "report.json").write_text(json.dumps(facts))


def _begin(name, patience):
    """Until more is reported, this is what failed. The watchdog needs neither the GIL nor a loop."""
    _report(failed=name)
    faulthandler.dump_traceback_later(patience, exit=True, file=_hang)


@hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    """A conftest imports perdure, which a mutant may already break."""
    imported = Path(importlib.util.find_spec("perdure").origin).resolve()
    if not imported.is_relative_to(Path.cwd()):
        raise UsageError(f"perdure comes from {imported}, and not from the copy")
    _begin("the import", COLLECTING)


def pytest_collection_modifyitems(items):
    if SURVEYING:
        servers = {"cluster", "own_cluster", "new_redis"}
        items[:] = [
            x
            for x in items
            if not re.search("postgres|redis", x.nodeid) and not servers & set(x.fixturenames)
        ]
        _tracer.start()
    else:
        found = {item.nodeid: item for item in items}
        items[:] = [found[name] for name in ORDERS["tests"] if name in found]


def pytest_runtest_logstart(nodeid):
    _begin(nodeid, 120 if SURVEYING else ORDERS["tests"][nodeid])
    if SURVEYING:
        _tracer.switch_context(nodeid)


def pytest_runtest_logreport(report):
    _seconds[report.nodeid] = _seconds.get(report.nodeid, 0) + report.duration
    if report.failed:
        _failed.add(report.nodeid)
        if not SURVEYING:
            os._exit(1)  # a mutant's clean-up may hang


def pytest_sessionfinish(exitstatus):
    faulthandler.cancel_dump_traceback_later()
    _hang.close()
    if exitstatus not in (ExitCode.OK, ExitCode.TESTS_FAILED, ExitCode.NO_TESTS_COLLECTED):
        return
    tests = {name: {"seconds": _seconds[name], "lines": {}} for name in _seconds if name not in _failed}
    if SURVEYING and tests:
        _tracer.stop()
        data = _tracer.get_data()
        for file in data.measured_files():
            path = os.path.relpath(file)
            for line, names in data.contexts_by_lineno(file).items():
                for name in tests.keys() & names:
                    tests[name]["lines"].setdefault(path, []).append(line)
    _report(passed=tests, left_out=sorted(_failed))
