"""Private: decides what a plan's steps take, from drafts to many requests. It knows neither transformers nor text."""
