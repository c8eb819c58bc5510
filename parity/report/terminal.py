"""A result as plain text."""

import textwrap

from parity.console import printable, short, table
from parity.report import words
from parity.report.result import Finding, Result

_WIDTH = 116
_NO_VERDICT = ("nondeterminism", "leftover-files")


def _paragraphs(texts: list[str], indent: str = "  ") -> list[str]:
    lines = (line for text in texts for line in printable(text).split("\n"))
    wrapper = textwrap.TextWrapper(
        _WIDTH, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return [wrapped for line in lines for wrapped in wrapper.wrap(line)]


def finding_lines(finding: Finding, labels: list[str]) -> list[str]:
    labels = ["first run", "second run"] if finding.cause == "nondeterminism" else labels
    rows = [[str(name), *map(words.shown, values)] for name, *values in finding.values]
    fix = [f"Fix: {finding.fix}"] if finding.fix else []
    source = table([[line.side, line.where, line.source] for line in finding.lines], indent="    ")
    return [
        *([*table([["", *labels], *rows]), ""] if rows else []),
        *_paragraphs(words.explanation(finding)),
        *(["", *source] if source else []),
        *([""] if source and fix else []),
        *_paragraphs(fix),
    ]


def warning_lines(warnings: list[Finding]) -> list[str]:
    sides: dict[tuple[str, str, str], list[str]] = {}
    for warning in warnings:
        sides.setdefault((warning.cause, warning.evidence, warning.fix), []).append(str(warning.side))
    return _paragraphs(
        [
            f"Warning ({cause}) for {' and '.join(who)}: {evidence}{f' Fix: {fix}' if fix else ''}"
            for (cause, evidence, fix), who in sides.items()
        ]
    )


def _answer(result: Result) -> list[list[str]]:
    about, labels = result.about, result.labels
    blocks = [_paragraphs(words.bisection(result))]
    # Not wrapped, so that an error and its log's path can be copied and searched for whole.
    if not any(finding.cause == "leftover-files" for finding in result.findings):
        blocks.append([f"  {line}" for line in printable(result.reason or "").splitlines()])
    for number, finding in enumerate(result.findings, 1):
        if len(result.findings) > 1 or (result.verdict == "inconclusive" and finding.cause not in _NO_VERDICT):
            blocks.append([f"{number}. {finding.cause}, {words.place(finding, result)}"])
        blocks.append(finding_lines(finding, labels))
    if (
        ((result.passed and result.updates) or about.workload)
        and about.updated is None
        and not (about.grid or about.sharpness or about.comparator)
    ):
        blocks.append(table([["", *labels], *words.summary_rows(result)]))
    return blocks


def render(result: Result) -> str:
    """The answer comes first, and the caveats after it."""
    about, shown = result.about, words.leading(result)
    blocks = [[printable(words.headline(result))], *_answer(shown), table(words.grid_rows(result))]
    blocks.append(_paragraphs(words.first_difference(result)))
    if changed := result.differences.get("versions"):
        rows = ([name, *pair] for name, pair in changed.items())
        blocks.append(table([["packages that differ", *result.labels], *rows]))
    blocks.append(_paragraphs(words.sharpness_lines(shown)))
    blocks.append(_paragraphs(words.coverage_lines(shown) + words.replay_lines(shown)))
    blocks += [warning_lines(result.warnings), _paragraphs([f"Note: {note}" for note in words.notes(result)])]
    footer = [f"data: {about.workload.data} ({about.workload.preset} preset)"] if about.workload else []
    footer += words.commit_lines(result)
    footer += [
        f"{name}: {short(path)}" for name, path in (("baseline", about.baseline), ("report", about.report)) if path
    ]
    blocks.append([f"  {printable(line)}" for line in footer])
    return "\n\n".join("\n".join(block) for block in blocks if block)
