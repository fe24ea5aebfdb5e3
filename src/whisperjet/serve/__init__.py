"""The server: every protocol in one batch. This imports nothing, so that `triton` loads without FastAPI."""
