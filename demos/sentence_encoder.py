"""A pretrained sentence encoder, which LAGOON uses for captions and RED for commands."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 256


@functools.cache
def load_encoder(model_name: str) -> tuple[Any, Any]:
    """Return the tokenizer and the model. The first call on a machine downloads them."""
    from transformers import AutoModel, AutoTokenizer, logging

    logging.disable_progress_bar()
    return AutoTokenizer.from_pretrained(model_name), AutoModel.from_pretrained(model_name)


def encode_sentences(sentences: Sequence[str], model_name: str = MODEL_NAME) -> NDArray[np.float32]:
    """Return unit vectors, (sentences, width): the normalized mean of each one's token states."""
    import torch

    tokenizer, model = load_encoder(model_name)
    vectors = []
    for start in tqdm(range(0, len(sentences), BATCH_SIZE), "encoding", delay=5):
        texts = list(sentences[start : start + BATCH_SIZE])
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        with torch.no_grad():
            states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        vectors.append(torch.nn.functional.normalize(states.sum(1)))
    return torch.cat(vectors).numpy()
