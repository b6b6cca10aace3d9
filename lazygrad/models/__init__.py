"""Language models in Hugging Face's format: GPT-2, Llama, Qwen2 and Qwen3."""

from lazygrad.models.base import LanguageModel
from lazygrad.models.conversation import chat
from lazygrad.models.generation import generate, stream
from lazygrad.models.loading import from_config, from_pretrained
from lazygrad.models.tokenizer import Tokenizer

__all__ = ["LanguageModel", "Tokenizer", "chat", "from_config", "from_pretrained", "generate", "stream"]
