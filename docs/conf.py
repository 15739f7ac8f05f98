"""Sphinx's settings for the manual, which `make docs` builds."""

import inspect
import re
from pathlib import Path
from typing import Any, TypeVar

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.nodes import make_refnode
from sphinx.util.typing import stringify_annotation

project = html_title = "specjax"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 4
highlight_language = "text"

nitpicky = True
# Other projects' types stay unlinked, since their inventories would have to be downloaded.
nitpick_ignore_regex = [("py:.*", r"(?!specjax\.).*")]

default_role = "literal"
autodoc_default_options = {"members": True, "inherited-members": "tuple,int,Enum,Protocol"}
autodoc_member_order = "groupwise"
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_attr_annotations = False
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["tables.css"]
html_copy_source = html_show_copyright = html_use_index = html_domain_indices = False

_NOT_NAMES = {"specjax.trace"}  # a file's format


def _front_page(app: Sphinx, page_name: str, source: list[str]) -> None:
    """Begins the site with the README, less its table of pages, which the sidebar replaces."""
    if page_name == "index":
        readme = (Path(app.srcdir).parent / "README.md").read_text().partition("## Manual")[0]
        source[0] = (
            re.sub(r"\]\((?!\w+:|#)", "](../", readme).replace("](../docs/", "](") + source[0]
        )


def _skip(app: Sphinx, kind: str, name: str, value: Any, skip: bool, _: Any) -> bool | None:
    """Leaves out a drafter's methods, which its protocol describes, and a named tuple's aliases."""
    owner, _, method = getattr(value, "__qualname__", "").rpartition(".")
    shared = method in ("init", "observe", "propose", "reset") and owner not in ("", "Drafter")
    return shared or str(value.__doc__).startswith("Alias for field") or None


def _inherit(app: Sphinx, kind: str, name: str, value: Any, _: Any, lines: list[str]) -> None:
    """Adds the attributes that a private base class lists."""
    for base in value.__mro__[1:] if kind == "class" else ():
        if found := re.search(r"^Attributes:\n(?: .*\n?)+", inspect.getdoc(base) or "", re.M):
            lines += ["", *found[0].splitlines(), ""]


def _signature(app: Sphinx, kind: str, name: str, value: Any, _: Any, shown: Any, __: Any) -> Any:
    """Hides a private constructor, and adds a result's type. Docstrings say more of arguments."""
    if kind == "class" and ("Get one from" in " ".join(value.__doc__.split()) or _abstract(value)):
        return "", None
    if kind in ("function", "method"):
        result = inspect.signature(value).return_annotation
        if result not in (inspect.Signature.empty, Any) and not isinstance(result, TypeVar):
            return shown, stringify_annotation(result, "smart")
    return None


def _abstract(cls: type) -> bool:
    return getattr(cls, "_is_protocol", False) or hasattr(cls, "__members__")


def _link_code(app: Sphinx, page: nodes.document, page_name: str) -> None:
    """Links code such as `ops.truncate` or `Recycle` to the reference, so pages need no markup."""
    domain = app.env.domains.python_domain
    public = {name: entry for name, entry in domain.objects.items() if not entry.aliased}
    classes = {name.split(".")[-1]: name for name in public if public[name].objtype == "class"}
    for code in list(page.findall(nodes.literal)):
        match = re.fullmatch(r"(\w+(?:\.\w+)*)(\(.*\))?", code.astext(), re.S)
        if not match or _inside(code, nodes.reference | nodes.title | addnodes.desc_signature):
            continue
        first, *rest = match[1].removeprefix("specjax.").split(".")
        parts = [classes.get(first, f"specjax.{first}"), *rest]
        # A bare word is a name only if it is a class's, and a path such as `ops.py` is none.
        if (first == match[1] and first not in classes) or match[1].endswith((".py", ".md")):
            continue
        prefixes = [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
        name = next((prefix for prefix in prefixes if prefix in public), None)
        if name is None and (not match[1].startswith("specjax.") or match[1] in _NOT_NAMES):
            continue
        if name is None or (name != prefixes[0] and public[name].objtype == "module"):
            logging.getLogger(__name__).warning(f"{match[1]} is not public", location=code)
            continue
        entry = public[name]
        link = make_refnode(app.builder, page_name, entry.docname, entry.node_id, code.deepcopy())
        code.replace_self(link)


def _inside(node: nodes.Node, kinds: Any) -> bool:
    return node.parent is not None and (
        isinstance(node.parent, kinds) or _inside(node.parent, kinds)
    )


def setup(app: Sphinx) -> None:
    app.connect("source-read", _front_page)
    app.connect("autodoc-skip-member", _skip)
    app.connect("autodoc-process-docstring", _inherit, priority=400)  # before napoleon
    app.connect("autodoc-process-signature", _signature)
    app.connect("doctree-resolved", _link_code)
