"""The plugin that gathers each failure's evidence, for its bundle and for the run record."""

import os
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from rankwise._bundles import capture, opened, sources
from rankwise._formats import archive, schema
from rankwise._formats.schema import Failure
from rankwise._plugin import keys
from rankwise._plugin.outcomes import PytestReport, cause_of, label, output_of

if TYPE_CHECKING:
    from rankwise._bundles.evidence import Evidence, EvidenceCollector


class BundleWriter:
    """Runs beside the tests: gathers each failure's evidence, and writes its bundle."""

    def __init__(self, config: pytest.Config, folder: Path | None, for_record: bool) -> None:
        self._config, self._folder, self._for_record = config, folder, for_record
        arguments = shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))
        arguments += map(str, config.invocation_params.args)
        self._run = capture.Invocation(
            config.rootpath, dict(os.environ), arguments, (), time.time()
        )
        self._collector: EvidenceCollector | None = None
        self._opened: dict[str, bool] = {}
        self._test_files: set[Path] = set()
        self._bundled = False  # whether this run of this test has its bundle
        self._earlier: Failure | None = None  # of an attempt before a retry
        self._follows_files = folder is not None and self._run.target is None
        if self._follows_files:
            opened.listen(self._note)
            config.add_cleanup(lambda: opened.stop(self._note))

    def _note(self, path: str, made: bool) -> None:
        self._opened.setdefault(path, made)

    @property
    def _evidence(self) -> "Evidence | None":
        return self._collector.latest if self._collector else None

    def pytest_pycollect_makemodule(self, module_path: Path) -> None:
        self._test_files.add(module_path)

    def pytest_runtest_logstart(self) -> None:
        self._earlier = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._bundled = False
        if self._collector:
            self._collector.latest = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self) -> None:
        if "rankwise._frontends.runner" not in sys.modules:
            return
        from rankwise._bundles.evidence import EvidenceCollector
        from rankwise._plugin.runner import runner_of

        self._collector = self._collector or EvidenceCollector(self._follows_files)
        extensions = runner_of(self._config).session.extensions
        # Last, so that in the ranks it is innermost.
        extensions[:] = [
            *(each for each in extensions if each is not self._collector),
            self._collector,
        ]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> keys.ReportWrapper:
        report = yield
        evidence, failure = self._evidence, None
        if report.failed:
            failure = self._failure(report, evidence)
            if not self._bundled and (path := self._bundle(item, report, failure, evidence)):
                self._bundled = True
                label(report, item, keys.BUNDLE, path)
            self._earlier = self._earlier or failure
        if self._for_record and (failure or report.when == "call"):
            _attach(report, failure or self._earlier, evidence.device if evidence else None)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> keys.CollectWrapper:
        report = yield
        if report.failed:
            failure = self._failure(report, None)
            _attach(report, failure, None)
            if collector.path.is_file() and (
                path := self._bundle(collector, report, failure, None)
            ):
                report.user_properties = [(keys.BUNDLE, path)]  # type: ignore[attr-defined]
        return report

    def _failure(self, report: PytestReport, evidence: "Evidence | None") -> Failure:
        text = report.longreprtext
        if report.sections and not (evidence and evidence.lanes):
            text += f"\n\n{output_of(report)}"
        return capture.failure_of(cause_of(report), text, evidence)

    def _bundle(
        self,
        node: pytest.Item | pytest.Collector,
        report: PytestReport,
        failure: Failure,
        evidence: "Evidence | None",
    ) -> str | None:
        config = self._config
        if self._folder is None or not config.stash.get(keys.BUNDLING, True):
            return None
        opened.stop(self._note)  # or the bundle's own reading would count as the tests'
        try:
            usage = self._usage(evidence) if self._follows_files else None
            schedule = config.stash.get(keys.SCHEDULE, None)
            run = replace(self._run, paths=config.args)
            bundle = capture.bundle_of(
                run, node.nodeid, node.path, failure, evidence, usage, schedule
            )
            return str(archive.write(bundle, self._folder))
        except Exception as error:  # the test's own failure matters more
            report.sections.append(("rankwise", f"No bundle was written: {error!r}"))
            return None
        finally:
            if self._follows_files:
                opened.listen(self._note)

    def _usage(self, evidence: "Evidence | None") -> sources.Usage:
        config, files = self._config, dict(self._opened)
        for path, made in (evidence.opened if evidence else {}).items():
            files[path] = files.pop(path, False) or made
        plugins = [p for p in config.pluginmanager.get_plugins() if isinstance(p, ModuleType)]
        ini = config.inipath if config.inipath and config.inipath.is_file() else None
        here = config.invocation_params.dir
        return sources.Usage(config.rootpath, here, ini, plugins, self._test_files, files)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        reports = [report for group in terminalreporter.stats.values() for report in group]
        pairs = [pair for report in reports for pair in getattr(report, "user_properties", ())]
        paths = dict.fromkeys(v for name, v in pairs if name == keys.BUNDLE and os.path.exists(v))
        if paths:
            terminalreporter.section("repro bundles")
        for path in paths:
            if self._run.target and "/testlogs/" in path:
                path = f"bazel-testlogs/{path.partition('/testlogs/')[2]}"
            terminalreporter.line(f"rankwise repro {shlex.quote(path)}")


def _attach(report: PytestReport, failure: Failure | None, hardware: str | None) -> None:
    findings = {"failure": failure and schema.dump(failure), "hardware": hardware}
    setattr(report, keys.FINDINGS, findings)
