"""Checkpoints with a perturbed random vision tower, pictures for them, and what transformers makes of both."""

import io
import json

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from tokenizers import Tokenizer

from tests.checkpoints import VISION_TOKENS, edit_tensors, mean_kl, qwen, read_tensors, save_random
from tests.drafts import Prediction
from tests.families import BASE, QWEN_MOE

TOWER = {
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_heads": 2,
    "num_position_embeddings": 36,
    "patch_size": 4,
    "out_hidden_size": 64,
}
PREPROCESSOR = {
    "size": {"shortest_edge": 4 * 64, "longest_edge": 300 * 64},
    "patch_size": 4,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.4],
}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    f"{{{{ part.text if part.type == 'text' else '{''.join(VISION_TOKENS)}' }}}}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def wrapper(text, kind=transformers.Qwen3_5Config, first_token=259):
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    tokens = {name: first_token + index for index, name in enumerate(names)}
    tower = TOWER | {"out_hidden_size": text.hidden_size}
    return kind(text_config=text.to_dict(), vision_config=tower, tie_word_embeddings=text.tie_word_embeddings, **tokens)


def save_seeing(folder, experts=False):
    """A dense one also has a draft layer."""
    if experts:
        fields = BASE | QWEN_MOE | {"num_experts": 4, "moe_intermediate_size": 32, "rope_parameters": ROPE}
        save_random(wrapper(transformers.Qwen3_5MoeTextConfig(**fields), transformers.Qwen3_5MoeConfig), folder)
    else:
        save_random(wrapper(qwen(rope_parameters=ROPE)), folder)
        draft = Prediction(rope_parameters=ROPE).state_dict()
        edit_tensors(folder, {f"mtp.{name.removeprefix('model.')}": tensor for name, tensor in draft.items()})
    head = read_tensors(folder)["lm_head.weight"]
    head[260] = 0  # transformers takes no reply that holds a picture's token
    edit_tensors(folder, {"lm_head.weight": head})
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    (folder / "chat_template.jinja").write_text(TEMPLATE, newline="\n")
    return folder


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def showing(*parts, role="user"):
    """A message of texts and pictures."""
    return {
        "role": role,
        "content": [
            {"type": "text", "text": part} if type(part) is str else {"type": "image_url", "image_url": {"url": part}}
            for part in parts
        ],
    }


def chats():
    square, wide, tall = (saved(noise(*size, seed)) for seed, size in enumerate([(40, 40), (403, 9), (15, 260)]))
    return {
        "square": [showing(square, "What is it?")],
        "wide": [showing("Look: ", wide)],
        "tall": [showing(tall)],
        "tiny": [showing(saved(noise(1, 3)), "?")],
        "scaled down": [showing(saved(noise(290, 170), "JPEG"), "Read it")],
        "two": [showing(square, "and", saved(noise(24, 56)), "differ")],
        "later": [showing("Hi"), {"role": "assistant", "content": "Hello"}, showing(saved(noise(56, 24)), "And this?")],
    }


class Reference:
    """transformers, from the files on."""

    def __init__(self, checkpoint):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
        self.processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(checkpoint)
        self.chat = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint)
        self.tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))

    def inputs(self, messages, reply=()):
        parts = [part for message in messages if type(message["content"]) is list for part in message["content"]]
        files = [Image.open(io.BytesIO(part["image_url"]["url"])) for part in parts if "image_url" in part]
        pictures = self.processor(list(map(ImageOps.exif_transpose, files)), return_tensors="pt")
        first, *rest = self.chat.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).split(
            VISION_TOKENS[1]
        )
        counts = (pictures["image_grid_thw"].prod(1) // 4).tolist()
        text = first + "".join(VISION_TOKENS[1] * count + after for count, after in zip(counts, rest, strict=True))
        ids = torch.tensor([[*self.tokenizer.encode(text).ids, *reply]])
        return {"input_ids": ids, "mm_token_type_ids": (ids == self.model.config.image_token_id).int(), **pictures}

    @torch.no_grad()
    def logits(self, messages, reply=()):
        return self.model(**self.inputs(messages, reply), use_cache=False).logits[0].numpy()


def replied(decoder, prompt, sampling, length=6):
    """A reply's tokens, and the logits that each was picked from."""
    generation = decoder.generate(prompt, sampling, length)
    tokens, logits = zip(*((token, generation.scores.fetch().copy()) for token in generation), strict=True)
    return list(tokens), np.stack(logits)


def divergence(model, messages, expected, sampling):
    """The worse of the prompt's mean KL and the reply's, from `expected(prompt, reply)`."""
    prompt = model.tokenizer.encode_chat(messages)
    reply, decoded = replied(model.decoder, prompt, sampling)
    exact = expected(prompt, reply)
    return max(mean_kl(exact[: len(prompt)], model.logits(prompt)), mean_kl(exact[len(prompt) - 1 : -1], decoded))
