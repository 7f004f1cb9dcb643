from xml.etree import ElementTree


def read_cases(path):
    """Returns each test case's element by name."""
    cases = list(ElementTree.parse(path).iter("testcase"))
    by_name = {case.get("name"): case for case in cases}
    assert len(by_name) == len(cases)
    return by_name


def outcomes(cases):
    def outcome(case):
        tags = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        return "+".join(tags) or "passed"

    return {name: outcome(case) for name, case in cases.items()}
