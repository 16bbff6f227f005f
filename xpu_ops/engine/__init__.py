"""Private: decides what a plan's steps take, such as drafts. It knows neither transformers nor text."""
