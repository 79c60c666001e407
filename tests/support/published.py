"""The published chat templates in llama.cpp's source, and what transformers renders with them."""

from tests.support import llama_cpp
from tests.support.histories import NAMED_TOKENS

FOLDER = llama_cpp.SOURCE / "models/templates"
NOT_FOR_CHAT = ("-tts", "-ASR", "translate")
PATHS = [path for path in sorted(FOLDER.glob("*.jinja")) if not any(word in path.name for word in NOT_FOR_CHAT)]


def transformers_prompt(source, messages, **variables):
    """Returns None where transformers cannot render the chat."""
    from transformers.utils.chat_template_utils import render_jinja_template

    variables = {"add_generation_prompt": True} | variables | NAMED_TOKENS
    try:
        return render_jinja_template([messages], chat_template=source, **variables)[0][0]
    except Exception:
        return None
