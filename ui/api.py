"""The `gr.api` endpoints. They call the page's handlers, and so share its sessions and limits."""

import inspect
import urllib.request
from collections.abc import Callable
from dataclasses import asdict
from functools import wraps
from io import BytesIO
from typing import Any

import gradio as gr
from gradio import FileData
from pydantic import ValidationError, validate_call
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from kcmp_core import InputError, KcmpError
from kcmp_core.types.photo import Group
from kcmp_core.types.status import Role

from .pages import photos, run
from .server.context import RequestContext, RouteState, format_validation_error
from .server.uploads import UploadStore


def _create_context(request: gr.Request, audit_id: str = "") -> RequestContext:
    workspace = request.state.sessions.get_workspace(request.request)
    return RequestContext(workspace, RouteState(audit=audit_id))


def _get_batch(uploads: UploadStore, file: FileData | str) -> str:
    """Return the batch id of `file`. An MCP client cannot upload, so it sends a data URL."""
    if isinstance(file, FileData):
        return file.path  # What `_receive_uploads` returned. It is never opened or fetched.
    try:
        if not file.startswith("data:"):
            raise ValueError
        response = urllib.request.DataHandler().data_open(urllib.request.Request(file))
    except ValueError:
        raise InputError("A file must be an upload or a valid data: URL.") from None
    with uploads.reserve_space(len(file)):
        return uploads.save_file(response.headers.get_filename("photo"), BytesIO(response.read()))


def create_audit(
    request: gr.Request,
    suspects: list[FileData | str],
    controls: list[FileData | str] | None = None,
    name: str = "",
    released: str = "",
    captions_alike: bool | None = None,
) -> dict[str, Any]:
    """Create an audit from uploaded files. Return its audit_id, its group sizes and any warnings.

    Args:
        suspects: Photos that the model may have trained on, with any caption files or exports.
            Each is an upload, or a URL such as data:image/jpeg;name=boat.jpg;base64,DATA.
        controls: Photos that the model cannot have seen.
        name: The audit's name.
        released: The model's release date, which splits the photos by their publication dates.
        captions_alike: Whether people wrote the captions of both groups in the same way.
    """
    workspace = _create_context(request).workspace
    groups: dict[Group, list[FileData | str]] = {"suspect": suspects, "control": controls or []}
    batches = {
        group: workspace.uploads.merge_batches([_get_batch(workspace.uploads, f) for f in files])
        for group, files in groups.items()
        if files
    }
    handle, warnings = workspace.create_audit(name), []
    context = _create_context(request, handle.id)
    try:
        handle.audit.footing.declare(released=released or None, captions_alike=captions_alike)
    except KcmpError:
        workspace.delete_audit(handle.id)
        for batch in batches.values():
            workspace.uploads.discard_batch(batch)
        raise
    for group, batch in batches.items():
        photos.start_adding_photos(context, batch, group).join()
        warnings += handle.warnings
    warnings += [rejection.reason for rejection in handle.audit.photos.rejections()]
    summary = handle.audit.summary()
    counts = {"suspects": summary.suspects, "controls": summary.controls}
    return {"audit_id": handle.id, **counts, "warnings": [*map(context.format_message, warnings)]}


def select_model(
    request: gr.Request,
    audit_id: str,
    spec: str,
    role: Role = "target",
    api_key: str = "",
    input_price: float | None = None,
    output_price: float | None = None,
) -> str:
    """Choose one of the audit's models.

    Args:
        audit_id: From create_audit.
        spec: The model, such as openai:NAME. "none" goes without a reference.
        role: The target is the model under test.
        api_key: Kept in memory only, for this session.
        input_price: US dollars for a million input tokens.
        output_price: US dollars for a million output tokens.
    """
    prices: dict[str, Any] = {"input_price": input_price, "output_price": output_price}
    context = _create_context(request, audit_id)
    response = run.select_model(context, role, spec.strip(), key=api_key.strip(), **prices)
    if "message" not in response:
        raise InputError(f"Another {role} would outdate finished runs. Confirm that on the page.")
    return str(response["message"])


def estimate_run(request: gr.Request, audit_id: str) -> dict[str, Any]:
    """Return a run's queries, cost and recipients, any obstacle to a verdict, and its estimate_id.

    Args:
        audit_id: From create_audit.
    """
    context = _create_context(request, audit_id)
    estimate_id = run.hash_run_config(context)
    estimate, obstacle = context.audit.estimate(), context.audit.outlook().obstacle
    return {
        "estimate_id": estimate_id,
        "queries": estimate.queries,
        "seconds": estimate.seconds,
        "cost_usd": estimate.cost,
        "recipients": estimate.recipients,
        "roles": [asdict(role) for role in estimate.roles],
        "obstacle": obstacle and context.format_message(obstacle.reason, obstacle.remedy),
    }


def start_run(
    request: gr.Request,
    audit_id: str,
    estimate_id: str,
    max_queries: int | None = None,
    max_spend: float | None = None,
) -> dict[str, Any]:
    """Start or resume the run in the background, and return its status.

    Args:
        audit_id: From create_audit.
        estimate_id: From estimate_run. It expires when the models, the method or the cap change.
        max_queries: A cap on the audit's queries. If omitted, the stored cap stays.
        max_spend: A cap on the audit's cost, in US dollars. If omitted, the stored cap stays.
    """
    run.start_run(
        _create_context(request, audit_id),
        estimate_id,
        max_queries="unchanged" if max_queries is None else max_queries,
        max_spend="unchanged" if max_spend is None else max_spend,
    )
    return get_status(request, audit_id)


def stop_run(request: gr.Request, audit_id: str) -> str:
    """Stop the run. Its replies are kept.

    Args:
        audit_id: From create_audit.
    """
    return run.stop_job(_create_context(request, audit_id))


def get_status(request: gr.Request, audit_id: str) -> dict[str, Any]:
    """Return the run's progress and state: idle, running, finished, stopped, failed or interrupted.

    Args:
        audit_id: From create_audit.
    """
    context = _create_context(request, audit_id)
    _, status = context.handle.get_status()
    progress = {name: getattr(status, name) for name in ("state", "stage", "done", "total")}
    return progress | {"message": context.format_message(status.message, status.remedy)}


def get_results(request: gr.Request, audit_id: str) -> dict[str, Any]:
    """Return the contents of report.json. As on the page, this counts as a look at the results.

    Args:
        audit_id: From create_audit.
    """
    from kcmp_core.reporting.document import build_report_document  # SciPy is slow to import.

    if not (by_target := _create_context(request, audit_id).handle.record_analyses()):
        raise InputError("No model has been asked yet. Call start_run first.")
    return build_report_document(list(by_target.values()))


def register_endpoints() -> None:
    """Add the endpoints to the `gr.Blocks` that is being built."""
    setup = (create_audit, select_model, estimate_run)
    for function in (*setup, start_run, stop_run, get_status, get_results):
        # Without a limit, one session's slow upload does not delay another's.
        gr.api(_wrap_endpoint(function), api_name=function.__name__, concurrency_limit=None)


def _wrap_endpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """Validate the arguments of `function`, and turn its errors into messages for the client."""
    validated = validate_call(config={"arbitrary_types_allowed": True})(function)

    @wraps(function)
    def call_endpoint(request: gr.Request, *args: Any) -> Any:
        context = None
        try:
            context = _create_context(request)
            return validated(**inspect.signature(function).bind(request, *args).arguments)
        except KcmpError as error:
            message = context.format_message(error) if context else str(error)
        except ValidationError as error:
            message = format_validation_error(error)
        raise gr.Error(message, print_exception=False)

    return call_endpoint


async def _receive_uploads(request: Request) -> Response:
    """Replace Gradio's upload route, whose cache is shared by all sessions and has no quota."""
    if not (length := request.headers.get("content-length", "")).isdecimal():
        return PlainTextResponse("An upload needs a Content-Length header.", 411)
    try:
        uploads = request.state.sessions.get_workspace(request).uploads
        with uploads.reserve_space(int(length)):
            async with request.form() as form:
                files = [file for file in form.getlist("files") if isinstance(file, UploadFile)]
                batches = [
                    await run_in_threadpool(uploads.save_file, file.filename or "", file.file)
                    for file in files
                ]
    except (KcmpError, ClientDisconnect) as error:
        return PlainTextResponse(str(error), 400)
    return JSONResponse(batches)


UPLOAD_ROUTE = Route("/gradio_api/upload", _receive_uploads, methods=["POST"])
