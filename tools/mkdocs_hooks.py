"""MkDocs hooks that add the files outside docs/ to the site.

The pages link to them by their paths in the repository, so that the links work on a Git host.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
ADDED_PATHS = [
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("examples/*.py")),
]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add each of ADDED_PATHS at its path relative to the repository root."""
    for path in ADDED_PATHS:
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=path))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Rewrite the links that leave or enter docs/, since the site has one directory for both."""
    return re.sub(r"\]\((\.\./|docs/)", "](", markdown)
