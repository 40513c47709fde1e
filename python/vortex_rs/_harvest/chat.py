"""Tokenises a chat with the tokenizer's template, and refuses a template that drops part of it."""

import datetime
import re
from contextlib import suppress
from typing import Any

from vortex_rs._harvest.records import Chat
from vortex_rs.shards._interface import ShardError

# Some templates write today's date. With a fixed one, a harvest can resume on another day.
_DATE = datetime.datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def chat_tokens(tokenizer: Any, chat: Chat) -> list[int]:
    if not tokenizer.chat_template:
        raise ShardError(
            f"{chat.place} is a chat, but the tokenizer of {tokenizer.name_or_path} has no chat "
            "template. Use a chat model, or save the records as text"
        )
    if ignored := _ignored(tokenizer, chat):
        raise ShardError(
            f"{chat.place} has {ignored}, which the chat template of {tokenizer.name_or_path} "
            "leaves out. Use a model whose template takes that, or remove it from the record"
        )
    ids: list[int] = _apply(tokenizer, chat, tokenize=True)
    return ids


def _ignored(tokenizer: Any, chat: Chat) -> str | None:
    """Names a part of the chat that the template leaves out, or returns None.

    Templates silently skip what they do not know. So each part is changed in turn: if the rendered
    text stays the same, the template ignored that part.
    """
    text = _apply(tokenizer, chat)

    def with_message(index: int, message: dict[str, Any]) -> Chat:
        return chat._replace(
            messages=[*chat.messages[:index], message, *chat.messages[index + 1 :]]
        )

    changes = {}
    if chat.tools:
        changes["'tools'"] = chat._replace(tools=None)
    if chat.documents:
        changes["'documents'"] = chat._replace(documents=None)
    for index, message in enumerate(chat.messages):
        if message["content"].strip() not in text:
            longer = message | {"content": message["content"] + "?"}
            changes[f"a message with the role {message['role']!r}"] = with_message(index, longer)
        for name in ("tool_calls", "function_call"):
            if message.get(name):
                changes[f"a message with {name!r}"] = with_message(index, message | {name: None})
    for name, changed in changes.items():
        # A template that fails after the change has looked at that part.
        with suppress(ShardError):
            if _apply(tokenizer, changed) == text:
                return name
    return None


def _apply(tokenizer: Any, chat: Chat, *, tokenize: bool = False) -> Any:
    try:
        template = tokenizer.get_chat_template(tools=chat.tools)
        return tokenizer.apply_chat_template(
            chat.messages,
            tools=chat.tools,
            documents=chat.documents,
            chat_template=_TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), template),
            tokenize=tokenize,
            return_dict=False,
            tokenizer_kwargs={"verbose": False},
            **chat.variables,
        )
    except MemoryError:
        raise
    except Exception as error:
        # A template can raise any exception.
        raise ShardError(
            f"{chat.place} is refused by the chat template of {tokenizer.name_or_path}: {error}"
        ) from error
