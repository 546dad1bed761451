"""The manual: each page's Python blocks run, in order, and its links lead somewhere."""

import pathlib
import re

import pytest
from forking import run_script

ROOT = pathlib.Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def source_of(page):
    return "\n".join(BLOCK.findall(page.read_text("utf-8")))


@pytest.mark.parametrize("page", [*filter(source_of, PAGES)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    source = source_of(page)
    peers = "torch|transformers|flax|optax|numpyro|diffrax"
    for peer in re.findall(rf"^(?:import|from) ({peers})\b", source, re.M):
        pytest.importorskip(peer)
    script = tmp_path / "page.py"
    script.write_text(f"{source}\nprint('the end')", "utf-8")
    assert run_script(script, cwd=tmp_path).stdout.endswith("the end\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text("utf-8")))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_page_of_shipped_operators_is_current(tmp_path):
    script = tmp_path / "check.py"
    script.write_text(
        f"import runpy; g = runpy.run_path({str(ROOT / 'docs/generate_operators.py')!r})\n"
        "print(g['page']() == g['PAGE'].read_text('utf-8'))"
    )
    assert run_script(script).stdout == "True\n", "run docs/generate_operators.py"
