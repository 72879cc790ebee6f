"""Taking a port, and serving on it until a signal."""

import os
import re
import signal
import socket
from ipaddress import ip_address
from threading import Timer
from types import FrameType

from bertsmith.errors import InputError, check_range, require_extra
from bertsmith.notes import note, warn
from bertsmith.serve import limits
from bertsmith.tasks.text_options import TextOptions
from bertsmith.workflows.model import load


def serve(
    model: str, host: str, port: int, api_key: str | None, device: str | None, precision: str, defaults: TextOptions
) -> None:
    require_extra("serve", "serve", "fastapi", "uvicorn", "prometheus_client")
    import uvicorn

    from bertsmith.serve.app import create_app

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if sig == signal.SIGINT and self.should_exit:
                os._exit(128 + sig)  # a batch cannot be interrupted, and nothing needs saving
            if sig == signal.SIGINT:
                note("Finishing what is in flight. Ctrl-C again stops at once.")
            if not self.should_exit:
                last_resort = Timer(limits.LAST_SECOND, os._exit, [128 + sig])
                last_resort.daemon = True
                last_resort.start()
            super().handle_exit(sig, frame)

    check_range("--port", port, 0, 65_535)
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise InputError("The --api-key is empty, or has a space or a character outside ASCII. Give another.")
    # Before the model is loaded, so that a port in use shows at once.
    with _listening(host, port) as listener:
        app = create_app(load(model, device=device, precision=precision), api_key, defaults)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ip_address(address).is_loopback:
            warn("Anyone who can reach this machine can use the model. Pass --api-key to limit that.")
        note(f"Serving {model} at http://{f'[{address}]' if ':' in address else address}:{port}/")
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=limits.GRACE_SECONDS)
        Server(config).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    if not host.strip():
        raise InputError("The --host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for all.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Give another --host or --port.") from None
    # Connections inherit it. Without it, each answer waits 40 ms between its header and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
