"""Writes a judged run as JUnit XML."""

import os
import re
from xml.etree import ElementTree

from .. import _secrets
from .._formats import properties, schema
from .verdict import JudgedRun, JudgedTest

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write(run: JudgedRun, header: schema.Header, name: str, seconds: float, path: str) -> None:
    root = ElementTree.Element("testsuites")
    suite = _add(root, "testsuite", name=name, time=f"{seconds:.3f}")
    suite.set("timestamp", header.created)
    origin, about = schema.origin_of(header), _add(suite, "properties")
    for key, value in properties.of_run(header.hardware, header.simulated, origin, run.deselected):
        _add(about, "property", name=key, value=value)
    for case in run.tests:
        _add_case(suite, case)
    if run.errors:
        _add_case(suite, JudgedTest(f"{name}::(runner)", causes=run.errors))
    suite.set("tests", str(len(suite.findall("testcase"))))
    for attribute, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    _secrets.cut_junit(root)
    ElementTree.indent(root)
    # Bazel's SIGKILL can come at any moment, and must find a whole file.
    ElementTree.ElementTree(root).write(f"{path}.new", encoding="utf-8", xml_declaration=True)
    os.replace(f"{path}.new", path)


def _add_case(suite: ElementTree.Element, case: JudgedTest) -> None:
    path, _, inside = case.node_id.partition("::")
    plain, bracket, parameters = inside.partition("[")
    *classes, function = plain.split("::")
    module = path.removesuffix(".py").lstrip("/").replace("/", ".")
    element = _add(
        suite,
        "testcase",
        classname=".".join([module, *classes]),
        name=function + bracket + parameters or path,
        time=f"{case.seconds:.3f}",
    )
    if path.endswith(".py"):
        element.set("file", path)
    if case.properties:
        about = _add(element, "properties")
        for name, value in case.properties:
            _add(about, "property", name=name, value=value)
    if case.causes:
        first, *others = case.causes
        details = [first.detail, *(f"{other.summary}\n{other.detail}" for other in others)]
        tag = "failure" if case.body_failed else "error"
        _add(element, tag, "\n\n".join(details), message=first.summary)
    elif not case.ran:
        element.set("status", "notrun")
        if case.is_skipped:
            _add(element, "skipped", message=str(case.skip_reason))
        else:
            message = "not run: the run ended before it"
            _add(element, "skipped", message=message, type=properties.NOT_RUN)
    if case.output:
        _add(element, "system-out", case.output)


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", /, **attributes: str
) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag, {k: _legal(v) for k, v in attributes.items()})
    element.text = _legal(text) or None
    return element


def _legal(text: str) -> str:
    """Spells out the characters that XML cannot hold, even as references."""
    return _NOT_XML.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
