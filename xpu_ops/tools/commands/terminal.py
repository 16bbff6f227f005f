"""Reads a chat's messages from a terminal, with line editing, a history and pasting."""

import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

from . import prompts


def check_packages() -> None:
    if not importlib.util.find_spec("prompt_toolkit"):
        raise RuntimeError("chat needs prompt_toolkit on a terminal: pip install prompt_toolkit")


def typed_messages() -> Iterator[str]:
    """Enter sends one, and Alt-Enter or Ctrl-J starts a new line in it. Pasted lines stay together."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
    for combination in ("escape", "enter"), ("c-j",):
        keys.add(*combination)(lambda event: event.current_buffer.newline(copy_margin=False))
    # Standard output holds the answers alone, and may be a file.
    session: PromptSession[Any] = PromptSession(
        "> ", multiline=True, key_bindings=keys, prompt_continuation="  ", output=create_output(sys.stderr)
    )
    while True:
        try:
            message = session.prompt()
        except KeyboardInterrupt:
            prompts.note("Ctrl-D ends the chat")
        except EOFError:
            return
        else:
            yield message
