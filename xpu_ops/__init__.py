"""SYCL kernels that speed up LLMs on Intel GPUs. The names in `__all__`, and `xpu_ops.ipex`, are the public API."""

from .hf import patch, unpatch
from .hf.checkpoint.loading import load
from .hf.checkpoint.quantizing import dequantize, quantize
from .hf.checkpoint.tokenizer_loading import load_tokenizer
from .ops.embedding import Embedding, embedding
from .ops.glu import glu
from .ops.rms_norm import add_rms_norm, rms_norm
from .ops.rope import apply_fast_rope_embedding, apply_rotary_pos_emb, rope
from .ops.rope_frequencies import rope_tables
from .ops.tvd import TVDLoss, tvd_loss
from .ops.vocab_parallel import VocabParallelEmbedding
from .runtime.devices import check_errors, is_available
from .weights.head_loss import LinearTVDLoss, linear_tvd_loss

__version__ = "0.1.0"

__all__ = [
    "Embedding",
    "LinearTVDLoss",
    "TVDLoss",
    "VocabParallelEmbedding",
    "add_rms_norm",
    "apply_fast_rope_embedding",
    "apply_rotary_pos_emb",
    "check_errors",
    "dequantize",
    "embedding",
    "glu",
    "is_available",
    "linear_tvd_loss",
    "load",
    "load_tokenizer",
    "patch",
    "quantize",
    "rms_norm",
    "rope",
    "rope_tables",
    "tvd_loss",
    "unpatch",
]
