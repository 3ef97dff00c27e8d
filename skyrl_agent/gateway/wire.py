"""What the wire formats share: reading a request, and the forms of an answer and a refusal."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from skyrl_agent.gateway.messages import InvalidRequestError

type Json = dict[str, Any]


@dataclass(frozen=True)
class Stream:
    """Server-sent events. They are made from a whole reply, so a refusal never follows a status of 200."""

    text: str

    @classmethod
    def of_typed(cls, events: Iterable[Json]) -> "Stream":
        return cls("".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events))


def read[T: BaseModel](form: type[T], body: bytes) -> T:
    try:
        return form.model_validate(json.loads(body))
    except ValidationError as error:
        detail = error.errors()[0]
        raise InvalidRequestError(f"{'.'.join(map(str, detail['loc'])) or 'body'}: {detail['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not JSON: {error}") from None


@contextmanager
def reading(place: str) -> Iterator[None]:
    """A malformed part of a request is the harness's fault, and must not fail the episode as a bug of ours would."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{place}: {error}") from None
    except KeyError as error:
        raise InvalidRequestError(f"{place}: the field {error} is missing") from None
    except (AttributeError, TypeError) as error:
        raise InvalidRequestError(f"{place}: a field has the wrong type ({error})") from None


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    """A tool as chat completions has it. Templates print it as it is, so the order of the keys counts."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def unservable_tool(kind: object) -> InvalidRequestError:
    return InvalidRequestError(
        f"tools of type {kind!r} are not supported, since only their provider can run or describe them; turn it off"
    )
