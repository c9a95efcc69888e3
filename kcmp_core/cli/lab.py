"""`kcmp lab`, `kcmp compare` and `kcmp reproduce`: measuring methods on known membership."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import InputError
from ..types.status import Role
from ..types.usage import Cap
from ..utils.formatting import format_duration
from . import audit_run
from .console import AsJson, print_json, print_message, show_progress_bars, strip_control_codes
from .documents import build_estimate_document
from .inputs import parse_prices

if TYPE_CHECKING:
    from ..audit.audit import Audit
    from ..audit.execution.estimate import Estimate
    from ..lab.baselines import BaselineConfig
    from ..lab.comparison import MethodComparison

commands = typer.Typer()

Seed = Annotated[
    int, typer.Option(min=0, max=2**31 - 1, metavar="N", help="The same seed, the same draws.")
]
Baselines = Annotated[
    str, typer.Option(metavar="A,B", help="Of image-infer, gray-box and aug-kl; or all, or none.")
]
Annotations = Annotated[
    Path | None,
    typer.Option(exists=True, help="The training set's COCO objects, for accuracy by region."),
]
_MAX_PASSES = 100
_SET_SIZES = (10, 30)
_TPR_NOTE = "A TPR at 1% FPR needs 100 non-members, and one at 5% FPR needs 20."


@commands.command("lab")
def run_lab_command(
    source: Annotated[
        Path, typer.Argument(metavar="PHOTOS", exists=True, help="A directory or ZIP of photos.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="New, or a lab to resume.")],
    captions: Annotated[
        Path | None, typer.Option(metavar="FILE", exists=True, help="A manifest of captions.")
    ] = None,
    photos: Annotated[
        int | None,
        typer.Option(metavar="N", help="Use so many photos in all; half are trained on."),
    ] = None,
    passes: Annotated[str, typer.Option(help="Audit after these passes, and before any.")] = "1,3",
    recipe: Annotated[
        str,
        typer.Option(metavar="NAME", help="Train on: captions, scraped, recaptioned or grounded."),
    ] = "captions",
    instances: Annotated[
        Path | None,
        typer.Option(metavar="FILE", exists=True, help="The photos' COCO objects, to train on."),
    ] = None,
    train_vision: Annotated[
        bool, typer.Option("--train-vision", help="Train the vision encoder too. Much slower.")
    ] = False,
    signals: Annotated[
        str, typer.Option(metavar="A,B", help="Only these of `kcmp signals`. Default: all.")
    ] = "",
    seed: Seed = 0,
    baselines: Baselines = "none",
    as_json: AsJson = False,
) -> None:
    """Train a small model on a random half of your photos, and see what an audit catches."""
    from ..lab.baselines import BaselineConfig, check_baseline_models
    from ..lab.experiment import Experiment, Split, load_captioned_photos, sample_split
    from ..lab.training import get_training_regime

    numbers = passes.replace(",", " ").split()
    if not numbers or not all(n.isdecimal() and int(n) <= _MAX_PASSES for n in numbers):
        raise InputError(
            f"--passes cannot be {passes!r}. Give whole numbers up to {_MAX_PASSES}, like 1,3."
        )
    baseline_config = BaselineConfig(baselines)
    regime = replace(get_training_regime(recipe, instances is not None), trains_vision=train_vision)
    usable, problems = load_captioned_photos(source, captions)
    print_message(*problems)
    check_baseline_models(baseline_config)
    with show_progress_bars() as bars:
        experiment = Experiment(out, regime, instances, bars, signals.replace(",", " ").split())
        experiment.initialize(source, Split(seed, sample_split(usable, photos, seed)))
        summary = experiment.run({int(number) for number in numbers}, baseline_config)
    if as_json:
        return print_json(summary)
    auc, intervals = summary["auc"], summary["intervals"]
    headers = ["1 pass" if key == "1" else f"{key} passes" for key in auc]
    _print_table(
        ["AUC (95% interval)", *headers],
        (
            [
                method,
                *(
                    _format_auc(auc[key].get(method), *intervals[key].get(method, ()))
                    for key in auc
                ),
            ]
            for method in auc["0"]
        ),
    )
    tprs = summary["tpr_at_fpr"]
    _print_table(
        ["TPR at 1% / 5% FPR", *headers],
        (
            [method, *(_format_tprs(tprs[key].get(method, {}).values()) for key in auc)]
            for method in auc["0"]
        ),
    )
    print_message(
        _TPR_NOTE,
        "An AUC of 0.5 is a coin toss. One pass over web-scale data leaves far less to find.",
    )
    return print_message(f"Each photo's scores are in {out / 'scores.json'}.")


@commands.command("compare")
def run_compare_command(
    context: typer.Context,
    audits: Annotated[
        list[Path],
        typer.Argument(metavar="AUDIT...", help="An audit, then others of the same photos."),
    ],
    ask: Annotated[bool, typer.Option("--ask", help="Ask what an ablation lacks.")] = False,
    temperature: Annotated[
        list[float] | None, typer.Option(help="Also at this temperature. Repeat it for several.")
    ] = None,
    baselines: Baselines = "none",
    percent: Annotated[float, typer.Option(help="The K of Min-K% and MaxRényi-K%.")] = 10,
    max_renyi_order: float = 0.5,
    mod_renyi_order: float = 1,
    annotations: Annotations = None,
    as_json: AsJson = False,
) -> None:
    """Set an audit beside its ablations, the paper's baselines and other audits."""
    from ..audit.audit import Audit
    from ..lab.baselines import BaselineConfig
    from ..lab.comparison import compare_methods

    baseline_config = BaselineConfig(baselines, percent, max_renyi_order, mod_renyi_order)
    with ExitStack() as stack, show_progress_bars() as bars:
        options = context.obj or {}
        first, *others = (stack.enter_context(Audit.open(path, **options)) for path in audits)
        comparison = compare_methods(
            first,
            others,
            ask=ask,
            temperatures=temperature or (),
            baselines=baseline_config,
            annotations=annotations,
            on_progress=bars,
        )
    _print_comparison(comparison, as_json)


@commands.command("reproduce")
def run_reproduce_command(
    context: typer.Context,
    source: Annotated[
        str,
        typer.Argument(
            help="A labeled directory, manifest or saved data set, or OWNER/NAME:SUBSET."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="AUDIT", help="New, or an audit to resume.")],
    target: Annotated[str, typer.Option(metavar="MODEL", help="The model to audit.")],
    helper: Annotated[str | None, typer.Option(metavar="MODEL", help="Writes the probes.")] = None,
    preset: Annotated[str, typer.Option(metavar="default|paper|simplified")] = "paper",
    baselines: Baselines = "all",
    annotations: Annotations = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same probes.")] = None,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="Show queries, time and cost; send nothing.")
    ] = False,
    price: Annotated[
        str | None, typer.Option(metavar="IN,OUT", help="The target's, for a million tokens.")
    ] = None,
    helper_price: Annotated[
        str | None, typer.Option(metavar="IN,OUT", help="The helper's.")
    ] = None,
    max_queries: Annotated[int | None, typer.Option(help="Cap the queries of all runs.")] = None,
    max_spend: Annotated[float | None, typer.Option(help="Cap the cost of all runs.")] = None,
    no_cap: Annotated[bool, typer.Option("--no-cap", help="Lift the audit's caps.")] = False,
    allow_training: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="Send non-members to this host, although it may train."),
    ] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Go on past unreadable replies or a changed model.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Go on where it would ask.")] = False,
    as_json: AsJson = False,
) -> None:
    """Audit a labeled set and run the baselines on it, as in the paper's Tables 1 and 2."""
    from ..audit.audit import Audit
    from ..audit.execution.model_roles import validate_spec
    from ..config import preset_settings
    from ..ingest.coco import read_coco_objects
    from ..ingest.parsing import truncate_problems
    from ..lab.baselines import BaselineConfig, check_baseline_models
    from ..lab.comparison import check_both_classes, compare_methods

    # The options are validated before anything is written.
    baseline_config = BaselineConfig(baselines)
    seed_setting = {} if seed is None else {"seed": seed}
    preset_settings(preset, **seed_setting)
    settings = {"preset": preset, **seed_setting}
    target = validate_spec(target, "target")
    lineup: dict[str, Any] = {"helper": validate_spec(helper, "helper")} if helper else {}
    lineup |= {} if preset == "default" else {"reference": "none"}
    if allow_training:
        lineup["allow_training"] = () if allow_training == ["none"] else allow_training
    cap = Cap(max_queries, max_spend)
    limits = {name: limit for name, limit in asdict(cap).items() if limit is not None}
    price_texts: dict[Role, str | None] = {"target": price, "helper": helper_price}
    prices = {role: parse_prices(text) for role, text in price_texts.items() if text is not None}

    with ExitStack() as stack:
        audit = stack.enter_context(Audit(out, **context.obj or {}))
        audit_run.warn_outdated_runs(audit, settings, lineup, confirm=not (estimate or yes))
        if estimate and audit.photos.ids():
            audit = stack.enter_context(audit.rehearsal())
        audit.change_settings(**settings)
        audit.change_lineup(target=target, **lineup)
        for role, role_prices in prices.items():
            audit.set_prices(role, role_prices)
        audit.budget.set_cap(replace(Cap() if no_cap else audit.budget.cap, **limits))
        added = audit.add_labeled_photos(source)
        rejections = [f"Left out: {rejection.reason}" for rejection in added.rejections]
        print_message(*truncate_problems(rejections + added.warnings))
        check_both_classes(photos := list(audit.photos.all()))
        if annotations:
            read_coco_objects(annotations, photos)
        cost = _print_reproduction_plan(audit, baseline_config, as_json and estimate)
        if estimate:
            return print_message(*map(str, audit.list_missing_consents(cost)))
        if not yes:
            audit_run.request_training_consent(audit, cost)
        check_baseline_models(baseline_config)
        try:
            with audit_run.monitor_job(audit), show_progress_bars() as bars:
                audit.run(keep_going=keep_going, on_progress=bars)
                print_message(*filter(None, [audit.status().message]))
                comparison = compare_methods(
                    audit, baselines=baseline_config, annotations=annotations, on_progress=bars
                )
        finally:
            print_message(*audit.budget.describe_usage())
    return _print_comparison(comparison, as_json)


def _print_reproduction_plan(audit: "Audit", config: "BaselineConfig", as_json: bool) -> "Estimate":
    from ..lab.baselines import describe_skipped_baselines, list_baseline_questions

    estimate = audit.estimate(questions=list_baseline_questions(audit, config))
    summary = audit.summary()
    print_message(f"Photos: {summary.suspects:,} members, {summary.controls:,} non-members.")
    audit_run.print_roles(estimate)
    if baseline_count := estimate.queries - audit.estimate().queries:
        print_message(f"{baseline_count:,} of the target's queries are for the baselines.")
    print_message(*describe_skipped_baselines(audit, config))
    if estimate.seconds:
        print_message(f"Expect about {format_duration(estimate.seconds)}.")
    if cap_description := audit.budget.describe_cap():
        print_message(cap_description)
    if not audit.budget.covers(estimate):
        print_message("The cap does not cover this run, and an unfinished run has no comparison.")
    if as_json:
        print_json(build_estimate_document(audit, estimate, audit.outlook(), []))
    return estimate


def _print_comparison(comparison: "MethodComparison", as_json: bool) -> None:
    if as_json:
        return print_json(comparison.as_dict())
    _print_table(
        [
            comparison.target,
            "AUC (95% interval)",
            "TPR at\n1% / 5% FPR",
            *(f"sets\nof {k}" for k in _SET_SIZES),
            "photos",
        ],
        (
            [
                method,
                _format_auc(result.auc, result.auc_low, result.auc_high),
                _format_tprs(result.tpr_at_fpr.values()),
                *(_format_auc(result.set_auc.get(size)) for size in _SET_SIZES),
                f"{result.members} + {result.non_members}",
            ]
            for method, result in comparison.methods.items()
            if result
        ),
    )
    if comparison.regions:
        _print_table(
            ["Region", "accuracy", "probes"],
            ([key, f"{r.accuracy:.2f}", str(r.probes)] for key, r in comparison.regions.items()),
        )
    for name, count in comparison.needs_queries.items():
        print_message(
            f"Not measured: {name}, which needs {count:,} new queries. "
            "Allow them with `kcmp compare --ask`."
        )
    print_message(*comparison.problems, f"{_TPR_NOTE} --json has each photo's scores.")
    return print_message(
        "The best of many rows looks good by chance, and sets magnify a chance gap too. "
        "Only `kcmp report` gives a verdict."
    )


def _format_auc(auc: float | None, *interval: float) -> str:
    if auc is None:
        return "-"
    return f"{auc:.2f}" + (" ({:.2f}-{:.2f})".format(*interval) if interval else "")


def _format_tprs(tprs: Iterable[float | None]) -> str:
    return " / ".join("-" if tpr is None else f"{tpr:.2f}" for tpr in tprs) or "-"


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    # Methods can differ only at the end of their names, so a long one is folded and not cut.
    table = Table(*(Column(strip_control_codes(h), overflow="fold") for h in header), box=None)
    for row in rows:
        table.add_row(*map(strip_control_codes, row))
    Console(markup=False, highlight=False, emoji=False).print(table)
