"""OpenAI's /v1/responses, without its stored state."""
