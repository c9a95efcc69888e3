"""`kcmp report`, `kcmp verify` and `kcmp signals`, and the results as terminal text."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..utils.formatting import pluralize
from .console import AsJson, AuditDirectory, print_json, print_message, print_result

if TYPE_CHECKING:
    from ..audit.audit import Audit
    from ..reporting.results import Results

commands = typer.Typer()
_MAX_SHOWN_EXHIBITS = 10


def show_results(audit: "Audit", as_json: bool, target: str | None = None) -> list["Results"]:
    """Print and return the results of `target`, or else of every target of `audit`."""
    from ..reporting.document import build_report_document

    reported = audit.collect_results(target)
    if as_json:
        print_json(build_report_document(reported))
    else:
        print_results(*reported)
    return reported


def print_results(*reported: "Results") -> None:
    """Print each of `reported`, after an overview if there are several."""
    from ..reporting.labels import describe_correction
    from ..reporting.messages import format_p_value
    from ..reporting.summary import rank_targets

    if len(reported) == 1:
        return print_result(_format_results(reported[0]))
    named = rank_targets(reported)
    lines = [f"{len(named)} targets. {describe_correction(reported)}"]
    for name, results in named.items():
        verdict = results.verdict
        p_value = "" if verdict.p_value is None else f" (p = {format_p_value(verdict.p_value)})"
        lines.append(f"  {name}: {results.summary.title}{p_value}")
    lines += [f"\n== {name}\n{_format_results(results)}" for name, results in named.items()]
    return print_result(*lines)


def _format_results(results: "Results") -> str:
    from ..reporting.labels import describe_primary_auc, get_signal_aucs, group_signals_by_access
    from ..reporting.messages import GROUP_TITLES, get_signal_title

    verdict, summary = results.verdict, results.summary
    if results.case.settings.is_scan and not verdict.headline.startswith(summary.title):
        lines = [f"{summary.title}.", *_format_exhibits(results), summary.answer]
        lines += [*filter(None, [summary.explanation]), f"Next: {summary.next_step}"]
        return "\n".join([*lines, *(f"Note: {notice}" for notice in results.case.notices)])
    lines = [] if verdict.headline.startswith(summary.title) else [f"{summary.title}."]
    lines += [*_format_exhibits(results), verdict.headline]
    if verdict.reason.lower() not in verdict.headline.lower():
        lines.append(verdict.reason)
    lines += filter(
        None, (describe_primary_auc(results), verdict.sensitivity, verdict.footing.sentence)
    )
    if verdict.statement:
        lines.append(f"You stated: {verdict.statement}")
    lines += [f"Next: {summary.next_step}", ""]
    for group, totals in results.groups.items():
        if totals.accuracy is not None:
            line = f"{GROUP_TITLES[group]}: {totals.accuracy:.0%} right on "
            line += pluralize(totals.probes, "probe")
            if totals.reference_accuracy is not None:
                line += f" (the reference model: {totals.reference_accuracy:.0%})"
            lines.append(line)
    basis = "" if results.combined else " by known labels"
    if verdict.twins:
        basis = " against twins"
    for heading, section in group_signals_by_access(get_signal_aucs(results)).items():
        if heading:
            lines.append(f"{heading}:")
        lines += [
            f"{get_signal_title(name)}: AUC{basis} "
            f"{result.auc:.2f} ({result.auc_low:.2f} to {result.auc_high:.2f})"
            for name, result in section.items()
        ]
    warnings = [check.detail for check in verdict.checks if check.status == "warning"]
    lines += [f"Note: {note}" for note in (*warnings, *results.case.notices, *results.limits[:2])]
    return "\n".join(lines)


def _format_exhibits(results: "Results") -> list[str]:
    if not results.exhibits:
        return []
    lines = [results.exhibits_sentence]
    for exhibit in results.exhibits[:_MAX_SHOWN_EXHIBITS]:
        suffix = " (control)" if exhibit.photo.group == "control" else ""
        lines += [
            f"  {exhibit.photo.file}{suffix}: {exhibit.description}",
            f"    Published: {' '.join(exhibit.caption.split())}",
            f"    The model: {exhibit.reply}",
        ]
    if hidden := results.exhibits[_MAX_SHOWN_EXHIBITS:]:
        lines.append(f"  And {len(hidden):,} more. --json lists them all.")
    return [*lines, ""]


@commands.command("report")
def run_report_command(
    directory: AuditDirectory,
    as_json: AsJson = False,
    target: Annotated[
        str | None, typer.Option(metavar="MODEL", help="One of its targets; else all of them.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the HTML, JSON and CSV go; else AUDIT/report."),
    ] = None,
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE.zip", help="Also write the evidence bundle.")
    ] = None,
) -> None:
    """Show an audit's verdict and write its report. With --json, only --out writes files."""
    from ..audit.audit import Audit
    from ..audit.export.reports import save_report
    from ..reporting.messages import PRIVATE_FILES_NOTICE

    with Audit.open(directory) as audit:
        reported = show_results(audit, as_json, target)
        if out or not as_json:
            paths = save_report(reported, audit.photos.picture, out or audit.folder / "report")
            print_message(f"The report is {paths[0]}. {PRIVATE_FILES_NOTICE}")
        if bundle:
            fingerprint = audit.write_bundle(bundle, target)
            print_message(f"The bundle is {bundle}. Keep its fingerprint elsewhere: {fingerprint}")


@commands.command("verify")
def run_verify_command(
    bundle: Annotated[Path, typer.Argument(help="An evidence bundle: its ZIP file or directory.")],
    fingerprint: Annotated[str, typer.Option(help="The one given when it was made.")] = "",
    as_json: AsJson = False,
) -> None:
    """Recompute a bundle's report from its raw replies. Exits with 0 only if it is confirmed."""
    from ..audit.export.bundle import verify_bundle
    from ..reporting.document import build_report_document

    check = verify_bundle(bundle, fingerprint)
    if as_json:
        document = {
            "ok": check.ok,
            "fingerprint": check.sha256,
            "problems": check.problems,
            "release": check.release,
            "unconfirmed": check.unconfirmed_reason,
            "results": build_report_document(check.reported) if check.reported else None,
        }
        print_json(document)
    elif check.problems:
        print_result("The bundle does not verify.", *check.problems)
    else:
        outcome = "Every file matches its hash. The report follows from the raw replies."
        if check.unconfirmed_reason:
            outcome = f"Not confirmed. Every file matches its hash. {check.unconfirmed_reason}"
        print_result(outcome, f"Fingerprint: {check.sha256}", "")
        if check.unconfirmed_reason:
            print_result("By today's scoring:")
        print_results(*check.reported)
    if not check.ok:
        raise typer.Exit(1)


@commands.command("signals")
def run_signals_command() -> None:
    """List the signals that --signals takes, those of installed packages too."""
    from ..signals.registry import get_signal_registry

    for signal in get_signal_registry().values():
        needs = f" Needs: {', '.join(signal.needs)}." if signal.needs else ""
        print_result(f"{signal.name}: {signal.sentence}{needs}")
