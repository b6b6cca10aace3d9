"""Language models in Hugging Face's format: GPT-2, Llama, Qwen2 and Qwen3."""

from lazygrad.models.base import LanguageModel
from lazygrad.models.generation import generate, stream
from lazygrad.models.loading import from_config, from_pretrained

__all__ = ["LanguageModel", "from_config", "from_pretrained", "generate", "stream"]
