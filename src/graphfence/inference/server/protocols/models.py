"""`/v1/models`, which OpenAI and Anthropic both have, each with its own fields."""

from datetime import UTC, datetime
from typing import Any

from graphfence.inference.server.served import ServedModel


def model_card(model: ServedModel, context: int, *, for_anthropic: bool) -> dict[str, Any]:
    if for_anthropic:
        return {
            "id": model.name,
            "type": "model",
            "display_name": model.name,
            "created_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": context,
        }
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "graphfence",
        "max_model_len": context,
    }


def model_list(model: ServedModel, context: int, *, for_anthropic: bool) -> dict[str, Any]:
    cards = [model_card(model, context, for_anthropic=for_anthropic)]
    if for_anthropic:
        return {"data": cards, "has_more": False, "first_id": model.name, "last_id": model.name}
    return {"object": "list", "data": cards}
