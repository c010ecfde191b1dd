"""The site's settings. `make docs` builds it.

The source folder is the repository's root, so that the same links work here and on a git host.
"""

import shutil
from pathlib import Path

import click

import clustersession
from clustersession.frontends.cli.main import verbs
from clustersession.providers.options import options_of

project = "clustersession"
release = clustersession.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]

root_doc = "README"
include_patterns = ["*.md", "docs", "docs/**"]
exclude_patterns = [".*", "*/node_modules", "site", "docs/contents.md"]
myst_heading_anchors = 3
smartquotes = False  # it would turn the -- of a flag into a dash

default_role = "literal"  # docstrings put code between single backticks
add_module_names = False
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"clustersession {release}"
html_copy_source = html_show_copyright = False


def add_contents(app, name, source):
    """The side bar hangs off the root page, and the README should not have to carry it."""
    if name == root_doc:
        source[0] += "\n" + Path(app.confdir, "contents.md").read_text()


def add_index_page(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def load_verbs(app):
    """Verbs and their plug-ins' flags load on first use, and sphinx-click sees only loaded ones."""
    context = click.Context(verbs)
    for name in verbs.list_commands(context):
        verbs.get_command(context, name).get_params(context)


def describe_provider_settings(app, kind, name, documented, options, lines):
    if kind == "class" and hasattr(documented, "capacity"):
        settings = options_of(documented).values()
        lines += ["", *(f":param {each.name}: {each.info.help}" for each in settings), ""]


def setup(app):
    app.connect("builder-inited", load_verbs)
    app.connect("autodoc-process-docstring", describe_provider_settings)
    app.connect("source-read", add_contents)
    app.connect("build-finished", add_index_page)
