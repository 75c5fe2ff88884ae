"""A sequence, as the scheduler sees it: only integers."""

from array import array
from collections.abc import Iterable
from hashlib import blake2b


def salt_digest(salt: str | None) -> bytes:
    """It is personalised, so that no salt can be chosen to equal the key of someone else's block."""
    return blake2b(salt.encode(errors="surrogatepass"), digest_size=20, person=b"cache_salt").digest() if salt else b""


class Sequence:
    __slots__ = (
        "_block_keys",
        "arrival_time",
        "block_table",
        "cache_salt",
        "is_isolated",
        "num_cached_tokens",
        "num_computed_tokens",
        "num_published_blocks",
        "num_scored_tokens",
        "num_tokens_to_score",
        "num_unsure_tokens",
        "swap_table",
        "token_ids",
    )

    def __init__(
        self, token_ids: Iterable[int], arrival_time: float = 0.0, scores_prompt: bool = False, cache_salt: bytes = b""
    ) -> None:
        self.token_ids = array("i", token_ids)
        self.arrival_time = arrival_time
        self.cache_salt = cache_salt  # from `salt_digest`
        self.block_table = array("i")
        self.swap_table: list[int] = []  # holds the blocks instead, while the sequence is swapped out
        self.num_computed_tokens = 0  # whose keys and values are in the cache
        self.num_cached_tokens: int | None = None  # found in the prefix cache when it first ran
        self.num_published_blocks = 0  # offered to the prefix cache
        # For prompt_logprobs: the leading positions whose logits are wanted, and those already given.
        self.num_tokens_to_score = len(self.token_ids) - 1 if scores_prompt else 0
        self.num_scored_tokens = 0
        self.num_unsure_tokens = 0  # at the end: guesses, or the place of a token that a running step is sampling
        self.is_isolated = False  # it neither reads nor adds to the prefix cache
        self._block_keys: list[bytes] = []

    def drop_tokens(self) -> None:
        """Once it has ended. Each of a request's completions has a copy of the prompt."""
        self.token_ids, self._block_keys, self.num_unsure_tokens = array("i"), [], 0

    def add_unsure(self, token_ids: list[int]) -> None:
        self.token_ids.extend(token_ids)
        self.num_unsure_tokens += len(token_ids)

    def take_unsure(self) -> list[int]:
        first = len(self.token_ids) - self.num_unsure_tokens
        taken, self.num_unsure_tokens = self.token_ids[first:].tolist(), 0
        del self.token_ids[first:]
        return taken

    def block_key(self, index: int, block_size: int) -> bytes:
        """Names a full block's content, which depends on the salt and on every token up to its end."""
        keys = self._block_keys
        while len(keys) <= index:
            tokens = self.token_ids[len(keys) * block_size : (len(keys) + 1) * block_size]
            keys.append(blake2b((keys[-1] if keys else self.cache_salt) + tokens.tobytes(), digest_size=20).digest())
        return keys[index]
