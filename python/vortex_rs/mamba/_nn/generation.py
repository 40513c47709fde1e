"""Generating tokens, for any model that is called as `MambaLMHeadModel` is."""

import math
import time
from collections.abc import ItemsView, KeysView, ValuesView
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vortex_rs._core import checks
from vortex_rs._core.shapes import expect_axes
from vortex_rs.mamba._nn.states import InferenceParams
from vortex_rs.torch._ops import state_dtype


class GenerateOutput(NamedTuple):
    """The result of `generate`. Like transformers', it can be read by attribute, index or key."""

    sequences: Tensor
    scores: tuple[Tensor, ...] | None

    def __getitem__(self, key: Any) -> Any:
        return self._asdict()[key] if isinstance(key, str) else tuple.__getitem__(self, key)

    def keys(self) -> KeysView[str]:
        """The names of the fields that are not None."""
        return dict(self.items()).keys()

    def values(self) -> ValuesView[Any]:
        return dict(self.items()).values()

    def items(self) -> ItemsView[str, Any]:
        return {name: each for name, each in self._asdict().items() if each is not None}.items()


@dataclass
class _Sampler:
    top_k: int
    top_p: float
    min_p: float
    temperature: float
    repetition_penalty: float

    def __post_init__(self) -> None:
        checks.integer("top_k", self.top_k, -1)
        for name in ("top_p", "min_p"):
            if (share := checks.finite(name, getattr(self, name), 0)) > 1:
                raise ValueError(f"{name} is {share}; expected at most 1")
        checks.finite("temperature", self.temperature, 0)
        checks.finite("repetition_penalty", self.repetition_penalty, 0, above=True)

    def __call__(self, logits: Tensor, so_far: list[Tensor]) -> Tensor:
        """Draws (batch, 1) tokens. Given the same seed, mamba_ssm draws the same ones."""
        logits = logits.to(state_dtype(logits))
        if (penalty := self.repetition_penalty) != 1:
            seen = torch.cat(so_far, 1)
            old = logits.gather(1, seen)
            logits = logits.scatter(1, seen, torch.where(old < 0, old * penalty, old / penalty))
        if self.top_k == 1 or self.temperature == 0:
            return logits.argmax(1, keepdim=True)
        if self.top_k <= 0:
            return self._draw(logits)
        best, tokens = logits.topk(min(self.top_k, logits.shape[1]))
        return tokens.gather(1, self._draw(best))

    def _draw(self, logits: Tensor) -> Tensor:
        below_best = (logits - logits.amax(1, keepdim=True)) / self.temperature
        chances = below_best.softmax(1)
        if self.min_p and self.top_k <= 0:
            chances = chances * (below_best >= math.log(self.min_p))
        elif 0 < self.top_p < 1:
            ranked, order = chances.sort(descending=True)
            # A token stays if the likelier ones do not yet make up top_p.
            chances = chances.scatter(1, order, ranked * (ranked.cumsum(1) - ranked < self.top_p))
        return torch.multinomial(chances, 1)


class GenerationMixin:
    """Gives `generate` to a model whose `forward` takes `input_ids`, `position_ids`,
    `inference_params` and `num_last_tokens`, and returns something with `logits`.
    """

    @torch.no_grad()
    def generate(
        self: Any,
        input_ids: Tensor,
        max_length: int | Tensor,
        top_k: int = 1,
        top_p: float = 0.0,
        min_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        *,
        repetition_penalty: float = 1.0,
        eos_token_id: int | list[int] | None = None,
        teacher_outputs: Tensor | None = None,
        vocab_size: int | None = None,
        cg: bool = False,
        enable_timing: bool = False,
        streamer: Any = None,
    ) -> Any:
        """Continues prompts of equal length, by at least one token.

        Args:
            input_ids: (batch, length).
            max_length: The length at which to stop, counting the prompt.
            top_k: Draw among this many likeliest tokens. 1 is greedy, and 0 allows all.
            top_p: If above 0, draw among the fewest tokens whose probabilities add up to this.
            min_p: If above 0, draw among tokens at least this likely, relative to the likeliest.
                As in mamba_ssm, it applies only with a `top_k` of 0, and then in place of `top_p`.
            temperature: Divides the logits. 0 is greedy.
            repetition_penalty: Above 1, lowers the logits of the tokens so far by this factor.
            eos_token_id: Stop when every sequence gives this, or one of these, at the same step.
            teacher_outputs: (batch, length): tokens to take in place of drawn ones, by position.
            vocab_size: Ignore the logits from this index on, which only pad the vocabulary.
            cg: Asks the original for CUDA graphs, and changes nothing here.
            enable_timing: Print how long it took.
            streamer: Its `put` gets the prompt and then each token, and its `end` is called last.

        Returns:
            (batch, length) tokens, with the prompt. If `return_dict_in_generate`, an object with
            those as `sequences`, and as `scores` each step's raw logits if `output_scores`.
        """
        _check_tokens("input_ids", input_ids)
        batch, length = input_ids.shape
        if not length:
            raise ValueError("input_ids has length 0; expected at least one token")
        limit = max_length.item() if isinstance(max_length, Tensor) else max_length
        max_length = checks.integer("max_length", limit, 1)
        ends = None if eos_token_id is None else torch.as_tensor(eos_token_id).to(input_ids.device)
        if vocab_size is not None:
            checks.integer("vocab_size", vocab_size, 1)
        forced = input_ids if teacher_outputs is None else teacher_outputs
        _check_tokens("teacher_outputs", forced)
        if len(forced) != batch:
            raise ValueError(f"teacher_outputs has {len(forced)} sequences; expected {batch}")
        sample = _Sampler(top_k, top_p, min_p, temperature, repetition_penalty)

        params, start = InferenceParams(max(max_length, length), batch), time.perf_counter()
        tokens, scores, positions = [input_ids], [], None
        if streamer is not None:
            streamer.put(input_ids.cpu())
        for at in range(length, max(max_length, length + 1)):
            output = self(
                tokens[-1], position_ids=positions, inference_params=params, num_last_tokens=1
            )
            logits = output.logits[:, -1, :vocab_size]
            if output_scores:
                scores.append(logits)
            token = forced[:, at, None] if at < forced.shape[1] else sample(logits, tokens)
            tokens.append(token)
            params.seqlen_offset, positions = at, torch.full_like(token, at)
            if streamer is not None:
                streamer.put(token.cpu())
            if ends is not None and torch.isin(token, ends).all():
                break
        if streamer is not None:
            streamer.end()
        sequences = torch.cat(tokens, 1)
        if enable_timing:
            sequences.cpu()  # Waits for the device.
            print(f"Prompt processing + decoding time: {(time.perf_counter() - start) * 1e3:.0f}ms")
        if not return_dict_in_generate:
            return sequences
        return GenerateOutput(sequences, tuple(scores) if output_scores else None)


def _check_tokens(name: str, tokens: Tensor) -> None:
    if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is not a tensor of int32 or int64")
    expect_axes(name, tokens, "batch length")
