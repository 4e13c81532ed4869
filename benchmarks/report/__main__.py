"""Rewrite the text between `<!-- name -->` and `<!-- end -->` in docs/, from the stored results."""

import argparse
import re
from functools import partial
from pathlib import Path

from benchmarks.report import calibration, learned_plans, likelihood, pipelines, speed

DOCS = Path(__file__).parents[2] / "docs"
BLOCK_PATTERN = re.compile(r"^<!-- ([\w-]+) -->\n.*?^<!-- end -->", re.DOTALL | re.MULTILINE)
# Each function returns the text of its blocks by name.
REPORTS = {
    "speed": partial(speed.render_blocks, DOCS / "images"),
    "likelihood": partial(likelihood.render_blocks, DOCS / "images"),
    "calibration": calibration.render_blocks,
    "learned_plans": learned_plans.render_blocks,
    "pipelines": pipelines.render_blocks,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", help=f"any of {', '.join(REPORTS)}; by default all")
    names = parser.parse_args().reports
    if unknown := set(names) - set(REPORTS):
        parser.error(f"unknown reports {sorted(unknown)}; choose from {', '.join(REPORTS)}")
    blocks = {}
    for name in names or REPORTS:
        blocks |= REPORTS[name]()

    def render_block(match):
        name = match[1]
        if names and name not in blocks:
            return match[0]
        return f"<!-- {name} -->\n{blocks[name]}\n<!-- end -->"

    for page in DOCS.glob("*.md"):
        text = BLOCK_PATTERN.sub(render_block, page.read_text(encoding="utf-8"))
        page.write_text(text, encoding="utf-8")


main()
