"""OpenAI's `/v1/responses`. The server stores nothing, so a request has the whole conversation."""
