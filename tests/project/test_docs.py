"""The manual's code runs, and its list of errors matches the source."""

import doctest
import json
import re
import sys

import pytest
from support import ROOT, SECOND_TORCH, TARGETS, device_or_skip, missing, need, succeed

from benchmarks import report

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.skipif(len(TARGETS) > 7, reason="the pages show a machine with no GPU")
@pytest.mark.filterwarnings("ignore::mldevices.DeviceWarning")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```py" in p.read_text()], ids=lambda p: p.name
)
def test_the_code_on_a_page_runs(page, fresh):
    need("torch"), need("jax"), need("scipy"), device_or_skip("pyopencl@opencl:1")
    for name in re.findall(r'from_pretrained\("(\S+/\S+)"', page.read_text()):
        try:
            need("transformers").AutoConfig.from_pretrained(name)
        except OSError as error:
            missing("models", f"{name} could not be downloaded: {error}")
    if '"sim"' in page.read_text() and not SECOND_TORCH:  # It would stay in this process.
        test = f"{__file__}::test_the_code_on_a_page_runs[{page.name}]"
        assert "1 passed" in succeed(
            sys.executable, "-m", "pytest", test, env={"TEST_SECOND_TORCH": "1"}
        )
        return
    names = {"__name__": "__main__"}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for language, code in re.findall(r"(?ms)^```(python|pycon)\n(.*?)^```", page.read_text()):
        if language == "python":
            exec(code, names)
        else:
            test = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            assert not runner.run(test, clear_globs=False).failed
            names = test.globs


def test_troubleshooting_quotes_real_messages():
    source = "".join(p.read_text() for p in ROOT.glob("mldevices/**/*.py"))
    source = re.sub(r"""["']\s*\n\s*f?["']""", "", source)
    quoted = re.findall(r"(?m)^\| `(.+?)` \|", (ROOT / "docs" / "troubleshooting.md").read_text())
    assert len(quoted) > 10
    assert [text for text in quoted if text not in source] == []


def test_the_benchmark_page_and_the_readme_show_the_recorded_figures():
    results = json.loads((ROOT / "docs" / "benchmarks.json").read_text())
    assert report.markdown(results) in (ROOT / "docs" / "benchmarks.md").read_text()
    assert report.headlines(results) in (ROOT / "README.md").read_text()
