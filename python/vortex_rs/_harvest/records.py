"""Turns a row of a corpus into a record: a text, token ids or a chat."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from vortex_rs._harvest.decoding import SURROGATE
from vortex_rs.shards._interface import ShardError

# A row gives the first of these that is not empty. Token ids come last, since they are right for
# one tokenizer only.
DEFAULT_COLUMNS = ("text", "messages", "input_ids")
# Fields that change what a model makes of token ids or a chat, and that a window cannot carry.
_UNUSABLE_WITH_IDS = (
    *("token_type_ids", "seq_idx", "cu_seqlens", "cu_seq_lens_q"),
    *("pixel_values", "input_features"),
)
_UNUSABLE_WITH_CHAT = ("functions", "image", "images", "audio", "audios", "video", "videos")

Row = Mapping[str, Any]


class TokenIds(NamedTuple):
    ids: list[int]
    # Whether an attention mask has already removed the padding.
    is_masked: bool
    # The file and the line or row, for errors.
    place: str


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    # Further arguments of the chat template.
    tools: list[Any] | None
    documents: list[Any] | None
    variables: dict[str, Any]
    place: str


def fields(columns: tuple[str, ...]) -> set[str]:
    """The names of all the fields that `records` may read from a row."""
    beside_ids = ("attention_mask", "position_ids", "seq_lengths", *_UNUSABLE_WITH_IDS)
    return {
        *columns,
        *(_prefix(column) + name for column in columns for name in beside_ids),
        *("system", "tools", "documents", "chat_template_kwargs", *_UNUSABLE_WITH_CHAT),
    }


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def records(
    row: Row, columns: tuple[str, ...], path: object, where: str
) -> list[str | TokenIds | Chat]:
    """The documents of a row: none if it is empty, and several if it holds packed token ids."""
    place = f"{path}: {where}"
    for column in columns:
        value = row.get(column)
        if isinstance(value, str) and _holds_json(column, value, is_chosen=len(columns) == 1):
            value = _field(row, column, place)
        if _is_empty(value):
            continue
        if isinstance(value, str):
            if SURROGATE.search(value):
                raise ShardError(f"{place} has half of a Unicode surrogate pair")
            return [value]
        if isinstance(value, list):
            if column == "messages" or isinstance(value[0], dict):
                return [_chat(row, column, place)]
            if column == "input_ids" or isinstance(value[0], int | list):
                return list(_token_ids(row, column, place))
        raise ShardError(
            f"{path}: {column!r} has type {type(value).__name__} in {where}; expected a string, "
            "a list of token ids or a list of messages. See --column"
        )
    return []


def _holds_json(column: str, value: str, *, is_chosen: bool) -> bool:
    """Whether a string should be parsed as JSON, which is how CSV holds a chat or token ids.

    A column `messages` that the user chose with `--column` may also be ordinary text.
    """
    if column == "messages":
        return not is_chosen or value.lstrip("[ \n").startswith("{")
    return column.endswith("input_ids")


def _prefix(column: str) -> str:
    """The mask of `chosen_input_ids` is `chosen_attention_mask`."""
    return column.removesuffix("input_ids") if column.endswith("input_ids") else ""


def _field(row: Row, name: str, place: str) -> Any:
    """A field that is a list or an object, or a string with the JSON of one. None if empty."""
    value = _parsed(row.get(name), name, place)
    return None if _is_empty(value) else value


def _parsed(value: Any, name: str, place: str) -> Any:
    if not isinstance(value, str) or not value:
        return value
    try:
        return json.loads(value, strict=False)
    except json.JSONDecodeError as error:
        raise ShardError(
            f"{place} has a string in {name!r} that is not JSON ({error.msg}: character "
            f"{error.pos + 1}). Write the field with json.dumps, or choose another with --column"
        ) from None


def _unusable(place: str, name: str, column: str) -> ShardError:
    return ShardError(
        f"{place} has {name!r} beside {column!r}, which harvest cannot give to the model. "
        "Remove the field to harvest without it"
    )


def _token_ids(row: Row, column: str, place: str) -> Iterator[TokenIds]:
    def numbers(name: str) -> Any:
        found = _field(row, name, place)
        # A tokenizer that returns tensors gives a batch of one.
        is_batch = isinstance(found, list) and len(found) == 1 and isinstance(found[0], list)
        found = found[0] if is_batch else found
        kinds = set(map(type, found)) if isinstance(found, list) else {type(found), list}
        if found is None or kinds <= {int}:
            return found
        is_numeric = kinds <= {int, float} or (kinds == {bool} and name.endswith("attention_mask"))
        if not is_numeric or any(each % 1 != 0 for each in found):
            raise ShardError(f"{place} has something other than a list of integers in {name!r}")
        return list(map(int, found))

    prefix, ids = _prefix(column), numbers(column) or []
    for name in _UNUSABLE_WITH_IDS:
        if name == "token_type_ids":
            # The model assumes zeros, so only other values would be lost.
            is_given = any(numbers(prefix + name) or ())
        else:
            is_given = not _is_empty(row.get(prefix + name))
        if is_given:
            raise _unusable(place, prefix + name, column)
    mask, positions = numbers(prefix + "attention_mask"), numbers(prefix + "position_ids")
    for name, values in (("attention_mask", mask), ("position_ids", positions)):
        if values is not None and len(values) != len(ids):
            raise ShardError(f"{place} has {len(ids)} token ids, but {len(values)} in its {name}")
    if mask is not None:
        if not set(mask) <= {0, 1}:
            raise ShardError(f"{place} has values other than 0 and 1 in its attention_mask")
        ids = list(itertools.compress(ids, mask))
        positions = positions and list(itertools.compress(positions, mask))
    lengths = numbers(prefix + "seq_lengths") or _lengths(positions or [], place) or [len(ids)]
    if sum(lengths) != len(ids) or min(lengths) < 0:
        raise ShardError(f"{place} has {len(ids)} token ids, but its seq_lengths are {lengths}")
    for start, end in itertools.pairwise([0, *itertools.accumulate(lengths)]):
        if end > start:
            yield TokenIds(ids[start:end], mask is not None, place)


def _lengths(positions: list[int], place: str) -> list[int]:
    """The lengths of packed documents, each of whose positions count up from 0."""
    starts = [index for index, position in enumerate(positions) if position == 0]
    lengths = [end - start for start, end in itertools.pairwise([*starts, len(positions)])]
    if positions != [position for length in lengths for position in range(length)]:
        raise ShardError(
            f"{place} has position_ids that do not count up from 0 in each document. Remove the "
            "field to let the model number the tokens"
        )
    return lengths


def _chat(row: Row, column: str, place: str) -> Chat:
    def objects(name: str) -> Any:
        if (found := _field(row, name, place)) is None:
            return None
        # Arrow's JSON type stores each element of a list as a string.
        items = [_parsed(each, name, place) for each in found] if isinstance(found, list) else [0]
        if not all(isinstance(each, dict) for each in items):
            raise ShardError(f"{place} has something other than a list of objects in {name!r}")
        return items

    for name in _UNUSABLE_WITH_CHAT:
        if not _is_empty(row.get(name)):
            raise _unusable(place, name, column)
    messages = [_message(each, place) for each in objects(column)]
    if not _is_empty(prompt := row.get("system")):
        system = _message({"role": "system", "content": prompt}, place)
        if messages[0]["role"] != "system":
            messages.insert(0, system)
        elif messages[0]["content"] != system["content"]:
            raise ShardError(f"{place} has 'system' and a different system message. Remove one")
    variables = _field(row, "chat_template_kwargs", place) or {}
    if not isinstance(variables, dict):
        raise ShardError(f"{place} has something other than an object in 'chat_template_kwargs'")
    return Chat(messages, objects("tools"), objects("documents"), variables, place)


def _message(message: dict[str, Any], place: str) -> dict[str, Any]:
    """Joins a message's content into one string, which is all that most chat templates take."""
    content = message.get("content")
    if isinstance(content, list):
        if not all(
            isinstance(each, dict) and isinstance(each.get("text"), str) for each in content
        ):
            raise ShardError(f"{place} has a message with a part that is not text. Remove the part")
        content = "".join(each["text"] for each in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    message = message | {"content": content}
    for name in ("role", "content"):
        if not isinstance(message.get(name), str):
            raise ShardError(
                f"{place} has a message with no string in {name!r}; expected messages such as "
                '{"role": "user", "content": "Hello"}'
            )
    if SURROGATE.search(message["content"]):
        raise ShardError(f"{place} has half of a Unicode surrogate pair")
    return message
