import importlib.util

# The engine's tests need none of the server's packages.
_HAS_PACKAGES = all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "llguidance", "openai")))
collect_ignore = [] if _HAS_PACKAGES else ["test_syntaxes.py", "test_api.py", "test_guards.py"]
