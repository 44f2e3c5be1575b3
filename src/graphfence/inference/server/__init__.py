"""The OpenAI protocol over the engine. It translates, and schedules nothing."""
