"""Build the Gradio app, and launch it or mount it on a FastAPI app."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI
from gradio.blocks import BlockFunction
from starlette.middleware import Middleware

from kcmp_core import InputError
from kcmp_core.audit.execution.model_roles import ModelFactory
from kcmp_core.models.factory import create_model
from kcmp_core.models.lifecycle import enable_process_tuning

from . import ASSETS, api, zerogpu
from .pages.layout import SERVER_FUNCTIONS
from .pages.results import preload_libraries
from .server.config import LOOPBACK_HOSTS, ServerConfig
from .server.middleware import SecurityMiddleware
from .server.routes import ROUTES
from .server.sessions import SessionManager
from .server.workspace import ToolkitSource

_PRELOAD_DELAY_SECONDS = 3  # Lets the first page load before the slow imports start.
_ROOT_HTML = """<div id="kcmp"><div id="cookie-warning" hidden><p class="notice warning">
Your browser keeps no cookie for this page, so here you can only look at the demo.
<a href="./" target="_blank" rel="noopener">Open KCMP in a tab of its own</a></p></div>
<div id="view"></div>
<div id="toasts" popover="manual" role="status"></div></div>"""
_START_JS = "import(new URL('kcmp/web/events.js', document.baseURI)).then(m => m.startApp(server))"
# Shared styles come first, so that a page's styles override them.
_STYLES = ("theme", "components", "pages", "masks", "photos", "results", "study_design")
_SCRIPTS = ("events", "page", "dom_diff", "uploads")
_HEAD = [f'<link rel="stylesheet" href="kcmp/web/{name}.css">' for name in _STYLES]
_HEAD += [f'<link rel="modulepreload" href="kcmp/web/{name}.js">' for name in _SCRIPTS]


class KcmpApp(gr.Blocks):
    """The app for `config`. Its `launch` and `mount` add the routes and the access control."""

    def __init__(
        self,
        config: ServerConfig,
        model_factory: ModelFactory = create_model,
        toolkit: ToolkitSource = None,
    ) -> None:
        super().__init__(title="KCMP", analytics_enabled=False, fill_width=True)
        self.sessions = SessionManager(config, model_factory, toolkit)
        self._is_mounted = False
        with self:
            root = gr.HTML(
                html_template=_ROOT_HTML,
                js_on_load=f"{_START_JS};{zerogpu.START_JS}" if config.is_zerogpu else _START_JS,
                server_functions=SERVER_FUNCTIONS,
                apply_default_css=False,
            )
            if config.is_zerogpu:
                zerogpu.register_gpu_event(root)
            if config.has_api:
                api.register_endpoints()

    def launch(self, **options: Any) -> Any:
        """Call `gr.Blocks.launch` with `options`, such as `auth` or `server_port`."""
        config = self.sessions.config
        options = {
            "server_name": config.host,
            "share": False,
            "favicon_path": ASSETS / "web" / "logo.svg",
        } | options
        is_public = options["share"] or options["server_name"] not in LOOPBACK_HOSTS
        if is_public and not config.is_shared:
            raise InputError(
                "`share` or `server_name` would open your own audits and API keys to others. "
                "Set KCMP_SHARED=1, which keeps visitors apart."
            )
        return super().launch(**self._get_server_options(options))

    def mount(self, app: FastAPI, path: str, **options: Any) -> FastAPI:
        """Call `gr.mount_gradio_app` to serve this app at `path` of `app`, with `options`."""
        self._is_mounted = True
        return gr.mount_gradio_app(app, self, path, **self._get_server_options(options))

    def serve(self, port: int | None = None, open_browser: bool = False) -> None:
        """The entry point: serve on `port` until interrupted."""
        enable_process_tuning()
        self.start_server(port, inbrowser=open_browser)
        if self.is_running:  # False when `gradio app.py` reloads the module.
            print(f"KCMP is running at {self.local_url} (Ctrl+C stops it).", flush=True)
            self.block_thread()

    def start_server(self, port: int | None = None, **options: Any) -> None:
        """Serve on `port` in the background until `close`. `options` go to `launch`."""
        try:
            self.launch(server_port=port, prevent_thread_lock=True, quiet=True, **options)
        except OSError as error:
            raise InputError(
                f"The app cannot listen at {self.sessions.config.host} on port "
                f"{port or 'of its own choice'}. Close the program that is using it, or name "
                "another with --port."
            ) from error

    async def preprocess_data(
        self, block_fn: BlockFunction, inputs: list[Any], *args: Any, **options: Any
    ) -> list[Any]:
        """Return `inputs` as sent. Gradio would download any URL in them, with no quota."""
        self.validate_inputs(block_fn, inputs)
        return inputs[: len(block_fn.inputs)]

    def run_startup_events(self) -> None:
        """Gradio calls this once the server runs, whether the app is launched or mounted."""
        if self.custom_mount_path is not None and not self._is_mounted:
            raise InputError(
                "gr.mount_gradio_app leaves out this app's routes and access control. "
                "Call demo.mount(app, path) in its place."
            )
        super().run_startup_events()
        threading.Thread(target=self.sessions.run_cleanup_loop, daemon=True).start()
        timer = threading.Timer(_PRELOAD_DELAY_SECONDS, preload_libraries)
        timer.daemon = True
        timer.start()

    def _get_server_options(self, options: dict[str, Any]) -> dict[str, Any]:
        config, app_kwargs = self.sessions.config, options.get("app_kwargs") or {}
        routes = [*ROUTES, api.UPLOAD_ROUTE, *([zerogpu.ROUTE] if config.is_zerogpu else [])]
        defaults = {
            "auth": None if "auth_dependency" in options else config.auth,
            "theme": gr.themes.Base(font=["system-ui"], font_mono=["monospace"]).set(
                body_background_fill="#f7f6f2", body_background_fill_dark="#131618"
            ),
            "footer_links": [],
            "pwa": False,
            "run_history": False,
            "enable_monitoring": False,
        }
        required = {
            "app_kwargs": {
                **app_kwargs,
                "routes": [*routes, *app_kwargs.get("routes", ())],
                "middleware": [Middleware(SecurityMiddleware), *app_kwargs.get("middleware", ())],
            },
            "head": "".join(_HEAD) + (options.get("head") or ""),
            "ssr_mode": False,
        }
        # Gradio's MCP server calls the endpoints through one client, whose session all would share.
        if config.is_shared or not config.has_api:
            required["mcp_server"] = False
        return defaults | options | required


def create_app(config: ServerConfig | None = None) -> KcmpApp:
    """Build the app with its real models. `config` defaults to the environment's."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    config = config or ServerConfig.from_environment()
    return KcmpApp(config, *(zerogpu.load_factories(config.models) if config.is_zerogpu else ()))


def launch_app(
    config: ServerConfig,
    port: int | None = None,
    model_factory: ModelFactory = create_model,
    toolkit: ToolkitSource = None,
) -> KcmpApp:
    """Serve the app for `config` on `port` in the background, until the result's `close()`."""
    (app := KcmpApp(config, model_factory, toolkit)).start_server(port)
    return app


def serve_app(
    config: ServerConfig | None = None,
    port: int | None = None,
    audits: Sequence[Path] = (),
    open_browser: bool = False,
) -> None:
    """Serve the app for `config` on `port`, with `audits` linked, until interrupted."""
    app = create_app(config)
    for directory in audits:
        app.sessions.owner_workspace.link_audit(directory)
    app.serve(port, open_browser)
