"""Step 4: select the models and the settings, estimate the cost, and run the audit."""

from typing import Annotated, Any, Literal

from pydantic import StringConstraints

from kcmp_core import Cap, InputError, KcmpError, Prices
from kcmp_core.audit.execution.model_roles import ROLES
from kcmp_core.audit.tools.manual import NEW_CHAT_INSTRUCTION, import_replies
from kcmp_core.config import NO_REFERENCE, Preset
from kcmp_core.models.devices import get_default_target
from kcmp_core.models.specs import PROVIDERS, build_spec, get_provider, parse_spec, split_spec
from kcmp_core.reporting.messages import SCAN_NOTICE
from kcmp_core.signals.registry import get_signal_registry
from kcmp_core.types.probe import ProbeKind
from kcmp_core.types.status import Role, TargetEntry, Task, describe_outdated_runs
from kcmp_core.utils.hashing import hash_json

from ..server.config import SMALL_MODELS
from ..server.context import HandlerResponse, Nullable, RequestContext, register_handler
from .study_design import render_design_card

Trimmed = Annotated[str, StringConstraints(strip_whitespace=True, max_length=1000)]


def render_run_page(context: RequestContext) -> str:
    """Render the forms. The slow estimate is loaded afterwards, by `show_estimate`."""
    audit = context.audit
    if context.handle.is_demo:
        return context.render_template("run/demo", target=audit.targets()[0])
    if not audit.photos.ids():
        return context.render_template("layout/no_photos")
    offered_specs = (*context.workspace.config.models, *SMALL_MODELS)
    return context.render_template(
        "run/page",
        specs={role: split_spec(getattr(audit.lineup, role)) for role in ROLES},
        offered_models={spec: get_provider(spec) for spec in offered_specs},
        providers=PROVIDERS,
        signals=get_signal_registry(),
        design_card=render_design_card(context),
        config_hash=hash_run_config(context),
        latest_run=_get_latest_run(context),
        imported_lineup=_get_imported_lineup(context),
        new_chat_instruction=NEW_CHAT_INSTRUCTION,
    )


def _get_imported_lineup(context: RequestContext) -> dict[str, str]:
    """Omit Python objects, which no spec can open, and a shared host's fixed vision models."""
    is_shared = context.workspace.config.is_shared
    return {
        role: name
        for role, name in context.audit.get_imported_lineup().items()
        if (name == NO_REFERENCE or get_provider(name) if role in ROLES else not is_shared)
    }


def hash_run_config(context: RequestContext) -> str:
    """Hash all that determines the requests. An estimate is valid only while this is unchanged."""
    audit, declarations = context.audit, context.audit.footing.declarations
    split = declarations.released, declarations.cutoff, declarations.nearest
    state = repr((split, audit.footing.record, audit.budget.cap, audit.budget.set_aside))
    lineup, settings = audit.lineup.model_dump(), audit.settings.model_dump()
    return hash_json(lineup, audit.chosen_targets, settings, state, _is_repeat(context))


def _is_repeat(context: RequestContext) -> bool:
    return context.route.show == "again"


def _get_latest_run(context: RequestContext) -> TargetEntry | None:
    spec = context.audit.lineup.target or get_default_target()
    runs = [entry for entry in context.audit.targets() if entry.info.spec == spec]
    return max(runs, key=lambda entry: entry.run, default=None)


def _request_confirmation(
    context: RequestContext, section: str, handler: str, args: dict[str, Any], **changes: Any
) -> HandlerResponse | None:
    """If `changes` invalidate finished runs, render a prompt that calls `handler` with `args`."""
    if not (outdated := context.audit.outdated_by(**changes)):
        return None
    values = {"section": section, "handler": handler, "warning": describe_outdated_runs(outdated)}
    html = context.render_template("run/confirmation", args=args | {"confirmed": True}, **values)
    return {"fragments": {f"confirmation-{section}": html}}


@register_handler
def show_estimate(context: RequestContext) -> HandlerResponse:
    """Render the run's cost, its recipients, and whether it can reach a verdict."""
    audit, config_hash, again = context.audit, hash_run_config(context), _is_repeat(context)
    values: dict[str, Any] = {"error": "", "again": again, "latest_run": _get_latest_run(context)}
    try:
        values["estimate"] = estimate = audit.estimate(again=again)
        values["missing_consents"] = audit.list_missing_consents(estimate)
        values["plans"] = audit.budget.suggest_plans(estimate, again=again)
        values["feasibility"] = audit.outlook(again=again)
        values["probe_cost"] = audit.describe_probe_cost(estimate, again=again)
        values["scan_notice"] = SCAN_NOTICE
    except KcmpError as error:
        values["error"] = context.format_message(error)
    _, status = context.handle.get_status()
    html = context.render_template("run/estimate", status=status, config_hash=config_hash, **values)
    return {"fragments": {f"estimate-{config_hash}": html}}


@register_handler
def select_model(
    context: RequestContext,
    role: Role,
    kind: Trimmed,
    name: Trimmed = "",
    url: Trimmed = "",
    key: Trimmed = "",
    input_price: Nullable[float] = None,
    output_price: Nullable[float] = None,
    is_own_server: bool = False,
    allow_training: bool = False,
    flex: bool = False,
    workspace_id: Trimmed = "",
    test: bool = False,
    confirmed: bool = False,
) -> HandlerResponse:
    """Set the model of `role`, and `test` it. `kind` is a provider, or a listed model's spec."""
    audit = context.editable_audit
    lineup: dict[str, Any] = {role: kind}
    if (input_price is None) != (output_price is None):
        raise InputError("Only one price is given. Give both, with 0 for what is free, or neither.")
    prices = None if input_price is None else Prices(input_price, output_price or 0)
    if kind not in ("", NO_REFERENCE):
        context.workspace.register_model(spec := build_spec(kind, name, url), key, workspace_id)
        lineup[role] = str(spec)
        if role != "helper" and spec.provider.takes_url and spec.provider.optional_features:
            hosts = {*audit.lineup.own_servers} - {spec.provider.host}
            lineup["own_servers"] = sorted(hosts | {spec.provider.host} if is_own_server else hosts)
        if spec.provider.has_flex_tier:
            lineup["flex"] = flex
        if spec.provider.may_train:
            hosts = {*audit.lineup.allow_training} - {spec.provider.host}
            hosts |= {spec.provider.host} if allow_training else set()
            lineup["allow_training"] = sorted(hosts)
    # `key` is omitted: the workspace has it by now, and it must not be sent back to the page.
    args: dict[str, Any] = {"role": role, "kind": kind, "name": name, "url": url, "test": test}
    args |= {"input_price": input_price, "output_price": output_price}
    args |= {"is_own_server": is_own_server, "allow_training": allow_training, "flex": flex}
    prompt = _request_confirmation(context, role, "select_model", args, lineup=lineup)
    if prompt and not confirmed:
        return prompt
    audit.change_lineup(**lineup)
    audit.set_prices(role, prices)
    try:
        return {"message": audit.test_connection(role) if test else f"The {role} is saved."}
    except KcmpError as error:  # The model is saved regardless, so the page must display it.
        return {"error": context.format_message(error), "redirect": context.route.model_dump()}


@register_handler
def confirm_imported_lineup(context: RequestContext) -> str:
    """Choose the models that the imported audit used. A missing API key is asked for later."""
    lineup = _get_imported_lineup(context)
    for role in ROLES:
        if lineup.get(role, NO_REFERENCE) != NO_REFERENCE:
            context.workspace.config.check_model(parse_spec(lineup[role]), has_api_key=True)
    context.editable_audit.change_lineup(**lineup)
    return "The audit's own models are chosen."


@register_handler
def update_lineup(
    context: RequestContext,
    detector: Trimmed,
    segmenter: Trimmed,
    clip: Trimmed,
    dtype: str,
    tiling: str,
    concurrency: int,
    device: Trimmed = "auto",
    confirmed: bool = False,
) -> HandlerResponse | str:
    """Set the vision models and the runtime options. An empty name selects the default model."""
    if context.workspace.config.is_shared:
        raise InputError("On a shared host, its owner chooses how models are run.")
    models = {"detector": detector, "segmenter": segmenter, "clip": clip}
    device = device.lower() or "auto"
    options = {"dtype": dtype, "tiling": tiling, "device": device, "concurrency": concurrency}
    args, lineup = models | options, {name: m or None for name, m in models.items()} | options
    prompt = _request_confirmation(context, "setup", "update_lineup", args, lineup=lineup)
    if prompt and not confirmed:
        return prompt
    context.editable_audit.change_lineup(**lineup)
    return "The set-up is saved."


@register_handler
def clear_api_keys(context: RequestContext) -> str:
    """Remove this session's API keys from memory."""
    context.workspace.clear_api_keys()
    return "The keys that you typed are forgotten."


@register_handler
def select_preset(
    context: RequestContext, preset: Preset, confirmed: bool = False
) -> HandlerResponse:
    """Apply `preset`. Invalidating finished runs must be `confirmed`."""
    args = {"preset": preset}
    prompt = _request_confirmation(context, "method", "select_preset", args, settings=args)
    if prompt and not confirmed:
        return prompt
    context.editable_audit.change_settings(**args)
    return {}


@register_handler
def end_scan(context: RequestContext) -> HandlerResponse:
    """Turn a scan into an audit with the default preset, and open the page for its controls."""
    context.editable_audit.change_settings(preset="default")
    return {"redirect": {"audit": context.handle.id, "step": "photos"}}


@register_handler
def remove_probe_signals(context: RequestContext) -> None:
    """Deselect the signals that need probes."""
    context.editable_audit.remove_probe_signals()


@register_handler
def update_settings(
    context: RequestContext,
    confounders: int,
    rotations: int,
    temperature: float,
    seed: int,
    probe_form: str | None = None,
    kinds: tuple[ProbeKind, ...] = (),
    signals: tuple[str, ...] = (),
    confirmed: bool = False,
) -> HandlerResponse | str:
    """Set the `Settings` fields of these names."""
    settings = context.editable_audit.settings
    args: dict[str, Any] = {"confounders": confounders, "rotations": rotations, "seed": seed}
    args |= {"temperature": temperature, "kinds": kinds, "signals": signals}
    args["probe_form"] = probe_form or settings.probe_form
    changes = {name: value for name, value in args.items() if value != getattr(settings, name)}
    prompt = _request_confirmation(context, "method", "update_settings", args, settings=changes)
    if prompt and not confirmed:
        return prompt
    context.editable_audit.change_settings(**changes)
    return "The method is saved."


@register_handler
def update_prompts(
    context: RequestContext,
    shape_prompt: str,
    color_prompt: str,
    recall_prompts: str,
    answer_tokens: int,
    recall_tokens: int,
    confirmed: bool = False,
) -> HandlerResponse | str:
    """Set the prompts of the current `probe_form`, one recall prompt per line, and token limits."""
    settings = context.editable_audit.settings
    prefix = "open_" if settings.probe_form == "open" else ""
    limits = {"answer_tokens": answer_tokens, "recall_tokens": recall_tokens}
    prompts = {"shape_prompt": shape_prompt, "color_prompt": color_prompt}
    values: dict[str, Any] = {prefix + name: text for name, text in prompts.items()} | limits
    values["recall_prompts"] = tuple(filter(None, map(str.strip, recall_prompts.splitlines())))
    changes = {name: value for name, value in values.items() if value != getattr(settings, name)}
    args = {**prompts, **limits, "recall_prompts": recall_prompts}
    prompt = _request_confirmation(context, "prompts", "update_prompts", args, settings=changes)
    if prompt and not confirmed:
        return prompt
    context.editable_audit.change_settings(**changes)
    return "The questions are saved."


@register_handler
def start_run(
    context: RequestContext,
    config_hash: str,
    task: Task | Literal["cap"] = "run",
    max_queries: Nullable[int] | Literal["unchanged"] = "unchanged",
    max_spend: Nullable[float] | Literal["unchanged"] = "unchanged",
    keep_going: bool = False,
) -> HandlerResponse:
    """Save the cap and start `task`, if `config_hash` shows that the estimate is current."""
    if config_hash != hash_run_config(context):
        raise InputError(
            "The models, the method or the cap were changed elsewhere. Reload to see how."
        )
    audit, again = context.editable_audit, _is_repeat(context)
    queries = audit.budget.cap.queries if max_queries == "unchanged" else max_queries
    spend = audit.budget.cap.spend if max_spend == "unchanged" else max_spend
    audit.budget.set_cap(Cap(queries, spend))
    if task == "cap":
        return {"message": "The cap is saved."}
    options: dict[str, Any] = {"keep_going": keep_going, "again": again} if task == "run" else {}
    context.start_job(lambda: audit.start(task, **options))
    return {"redirect": {"audit": context.route.audit, "step": "run"}} if again else {}


@register_handler
def fit_to_cap(context: RequestContext, signals: tuple[str, ...]) -> str:
    """Select `signals`, and subsample the photos so that the cap covers the run."""
    audit = context.editable_audit
    audit.change_settings(signals=signals)
    audit.budget.fit(again=_is_repeat(context))
    return f"Photos set aside, at random: {audit.budget.set_aside:,}."


@register_handler
def start_task(context: RequestContext, task: Task) -> HandlerResponse:
    """Start `task` from any step if its models are local. Otherwise redirect to the estimate."""
    audit = context.editable_audit
    response = {"redirect": {"audit": context.route.audit, "step": "run"}}
    if task == "run" and "target" in _get_imported_lineup(context):
        return response | {"message": "Choose the models of this imported audit first."}
    specs = [audit.lineup.helper]
    if task == "run":
        specs += [audit.lineup.target, audit.lineup.reference, *audit.chosen_targets]
    providers = [get_provider(spec) for spec in specs if spec and spec != NO_REFERENCE]
    if not all(provider and provider.is_local for provider in providers):
        return response | {"message": "See what will be sent, and to whom, before you start."}
    assignment = audit.footing.arrangement()
    needs_date = assignment.dated > 0 and not assignment.controls and not assignment.record
    if task == "run" and (needs_date or audit.outlook().needs_statement):
        message = "One question first, which decides whether there is a verdict."
        return response | {"message": message}
    context.start_job(lambda: context.editable_audit.start(task))
    return response if task == "run" else {}


@register_handler
def stop_job(context: RequestContext) -> str:
    """Request that the running job stop. A second call abandons the replies in flight."""
    audit = context.editable_audit
    if context.handle.get_status()[0] == "add":
        context.handle.stop_ingest()
        return "Stopping after the current photo."
    is_repeated = audit.status().stopping
    audit.stop()
    if is_repeated:
        return "Stopping without the replies in flight. Their queries count as spent."
    return "Stopping: nothing new is sent."


@register_handler
def import_reply_file(context: RequestContext, batch: str) -> str:
    """Import the replies of a manual target from `batch`."""
    with context.workspace.uploads.open_batch(batch) as (path, *_):
        result = import_replies(context.editable_audit, path)
    context.handle.warnings = result.problems
    return f"New replies: {result.added:,}. Still unanswered: {result.pending:,}."
