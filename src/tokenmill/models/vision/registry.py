"""Lists the architectures that take images."""

from tokenmill.models.vision import gemma4, qwen, siglip
from tokenmill.models.vision.tower import Tower

# Each has the name of its image processor, and its vision encoder.
TOWERS: dict[str, tuple[str, type[Tower]]] = {
    "Gemma3ForConditionalGeneration": ("gemma3", siglip.Gemma3),
    "Gemma4ForConditionalGeneration": ("gemma4", gemma4.Gemma4),
    "Gemma4UnifiedForConditionalGeneration": ("gemma4_unified", gemma4.Gemma4Unified),
    "Idefics3ForConditionalGeneration": ("idefics3", siglip.Idefics3),
    "Qwen3VLForConditionalGeneration": ("qwen", qwen.Qwen3Vl),
    "Qwen3VLMoeForConditionalGeneration": ("qwen", qwen.Qwen3Vl),
    "Qwen3_5ForConditionalGeneration": ("qwen", qwen.Qwen35),
    "Qwen3_5MoeForConditionalGeneration": ("qwen", qwen.Qwen35),
    "Qwen4ForConditionalGeneration": ("qwen", qwen.Qwen35),
    "Qwen4ExpForConditionalGeneration": ("qwen", qwen.Qwen35),
    "Qwen4MoeForConditionalGeneration": ("qwen", qwen.Qwen35),
    "SmolVLMForConditionalGeneration": ("idefics3", siglip.Idefics3),
}
