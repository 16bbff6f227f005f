"""transformers' OpenAI server, with a loader that gives it our model. Importing this needs the extra `serve`."""

import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from tqdm import tqdm
from transformers import GenerationConfig
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from .. import models
from . import prompts


class Server(Serve):
    """Runs until it is stopped. Pinned to one name, the server refuses a request for any other."""

    def __init__(self, source: models.ModelChoice, listener: socket.socket) -> None:
        self.source, self.listener = source, listener
        super().__init__(force_model=source.name)  # which calls `run`

    def run(self) -> None:
        self.loader = Loader(self.source)
        host, port = self.listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        prompts.note(f"loading {self.source.name} on {self.source.device}, to serve it at http://{address}:{port}/v1")
        # Uvicorn stops, and then raises the signal again. By default that would skip Python's own clean-up.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            super().run(self.listener)
        except RuntimeError as error:  # one from the model's process comes with its type in front
            raise RuntimeError(str(error).removeprefix("RuntimeError: ")) from error


class Loader(model_manager.ModelLoader):
    """The server reads the configuration and the tokenizer, and sends a pickle of this to the model's own process."""

    def __init__(self, source: models.ModelChoice) -> None:
        super().__init__()
        self.source = source

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        # What is left unset here stays the model's. Without `do_sample`, a request's temperature might be ignored.
        return self.source.config(), GenerationConfig(do_sample=True)

    def load_processor(self, model_id: str) -> Any:
        return self.source.tokenizer()

    def load_model_and_processor(self, model_id: str, on_progress: Callable[..., Any] | None = None) -> tuple[Any, Any]:
        tqdm.set_lock(threading.RLock())  # its own is a semaphore, which the server's way of ending us would leak
        try:
            model = self.source.model()
        except RuntimeError:
            model_manager.logger.disabled = True  # it would print a traceback above the command's one line
            raise
        model.load_custom_generate = _refuse_other_code
        tokenizer = self.source.tokenizer()
        return models.stop_at_eos(model, tokenizer), tokenizer


def _refuse_other_code(*_: object, **__: object) -> NoReturn:
    """A request's `generation_config` reaches `generate`, which would fetch the repository that it names."""
    raise ValueError("this server runs no `custom_generate`")
