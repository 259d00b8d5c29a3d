"""Starts a server. Child processes are spawned first, so that their imports run in parallel with the frontend's."""

import contextlib
import resource
import signal
from collections.abc import Callable

from thunkd.errors import UnavailableError
from thunkd_server.service import logs
from thunkd_server.service.compile_pool import CompilePool
from thunkd_server.service.settings import Settings
from thunkd_server.service.worker_supervisor import WorkerProcess


def run_server(
    settings: Settings,
    is_shared: bool = True,
    on_ready: Callable[[str], None] = lambda address: None,
    is_active: Callable[[], bool] = lambda: True,
) -> None:
    """Serves until SIGTERM or SIGINT, then drains; a second signal aborts the drain.

    `is_shared` is false for an embedded server, which has one client.
    """
    logs.configure_logging(settings.log_level)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, signal.default_int_handler)
    with contextlib.ExitStack() as cleanup, contextlib.suppress(KeyboardInterrupt):
        first_worker = WorkerProcess(settings, next(iter(settings.device), ""))
        cleanup.callback(first_worker.terminate, UnavailableError("the server has stopped"))
        pool = cleanup.enter_context(contextlib.closing(CompilePool(settings, is_shared)))

        from thunkd_server.service.server import Server

        server = Server(settings, is_shared)
        on_ready(server.start(first_worker, pool, cleanup))
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_while(is_active)
        server.drain_sessions()
