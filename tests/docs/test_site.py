"""Reads the site that `make docs` built."""

import inspect
import re
from pathlib import Path

import pytest
from api import surface

ROOT = Path(__file__).parents[2]
SITE = ROOT / "build/site"


@pytest.fixture(scope="module")
def reference():
    """By name, the HTML of each entry of the API reference, up to the next."""
    _, *parts = re.split(
        r'<dt class="sig sig-object py" id="([\w.]+)">', (SITE / "api.html").read_text()
    )
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("module", surface.modules(), ids=lambda module: module.__name__)
def test_the_reference_describes_every_public_name(module, reference):
    missing = []
    for name, value in surface.exported(module).items():
        name = f"{module.__name__}.{name}"
        members = surface.methods(value) if inspect.isclass(value) else ()
        for each in (name, *(f"{name}.{member}" for member in members)):
            if "<dd><p>" not in reference.get(each, ""):
                missing.append(each)
        for field in surface.attributes(value) if inspect.isclass(value) else ():
            if f"<strong>{field}</strong>" not in reference.get(name, ""):
                missing.append(f"{name}.{field}")
    assert not missing


def test_pages_fetch_nothing_from_other_hosts():
    fetched = r"""(?:src=|<link[^>]* href=|url\(|@import )["']?((?:https?:)?//[^"') ]+)"""
    files = [*SITE.glob("*.html"), *SITE.glob("_static/**/*.css")]
    assert len(files) > len(list(ROOT.glob("docs/*.md")))
    assert not [url for file in files for url in re.findall(fetched, file.read_text())]


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")} - {"index.md"}
