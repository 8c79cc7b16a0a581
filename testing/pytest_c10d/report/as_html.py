"""The HTML report: one page that needs no other file."""

from importlib import resources

import jinja2

from . import support, wording
from .records import BY_SEVERITY, Run, count


def render(run: Run) -> str:
    templates = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.visible("" if value is None else value),
    )
    templates.filters["one_line"] = wording.one_line
    templates.filters["transition"] = wording.transition
    page = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return templates.from_string(page).render(
        run=run,
        tests=sorted(run.tests, key=lambda test: BY_SEVERITY.index(test.state)),
        counts=count(run.tests),
        tables=support.tables(run),
        areas=support.areas(run),
        headline=wording.headline(run),
        incomplete=" ".join(wording.problems(run)),
        against_baseline=run.baseline and wording.against_baseline(run.baseline),
        changes=wording.changes(run.baseline) if run.baseline else {},
        labels=wording.LABELS,
        marks=support.MARKS,
        legend=support.LEGEND,
    )
