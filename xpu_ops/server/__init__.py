"""Private: turns requests into the engine's jobs, and their tokens into answers.

`chat` shares the modules that know no HTTP: `templates`, `encoding`, `syntaxes` and `answers`.
"""
