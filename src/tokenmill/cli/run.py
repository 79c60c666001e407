"""Complete a prompt as it stands, without a chat template, or ask about images through it."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tokenmill.api.inputs import Conversation
from tokenmill.api.llm import LLM
from tokenmill.checkpoint.files import read_text, user_path
from tokenmill.cli import flags
from tokenmill.cli.adapter_flags import add_adapter_choice, chosen_adapter
from tokenmill.cli.images import image_error_labels, user_message
from tokenmill.cli.reporting import report, report_failure
from tokenmill.cli.structured_flags import add_structured_flags, blaming_the_flag, structured_outputs
from tokenmill.engine.protocol import Acceptance
from tokenmill.errors import renaming
from tokenmill.sampling_params import SamplingParams

_MAX_TOKENS = 16


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser("run", '--model <dir> --prompt "<text>" [flags]', __doc__)
    parser.add_argument("--prompt", metavar="TEXT", help="the text to continue")
    parser.add_argument("--prompt-file", metavar="FILE", help="read the prompt from a file, or from stdin if it is -")
    parser.add_argument("--image", type=Path, action="append", metavar="PATH", help="an image; may be repeated")
    parser.add_argument("--stream", action="store_true", help="print the text as it comes")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="load once, and run N times")
    flags.add_sampling_flags(
        parser,
        max_tokens=_MAX_TOKENS,
        temperature=0,
        top_p=1,
        top_k=0,
        min_p=0,
        typical_p=1,
        xtc_probability=0,
        repetition_penalty=1,
    )
    parser.set_defaults(max_tokens=None)
    add_structured_flags(parser)
    add_adapter_choice(parser)
    args = parser.parse(arguments)
    if args.prompt_file is not None:
        if args.prompt is not None:
            parser.error("--prompt and --prompt-file both give the prompt; leave one out")
        args.prompt = sys.stdin.read() if args.prompt_file == "-" else read_text(user_path(args.prompt_file))
    if args.prompt is None:
        parser.error('--prompt "<text>" is required')
    lora = chosen_adapter(parser, args)
    args.structured_outputs = structured_outputs(parser, args)
    if args.max_tokens is None:
        args.max_tokens = 0 if args.structured_outputs or args.image else _MAX_TOKENS  # these end by themselves
    prompt = [user_message(args.prompt, args.image)] if args.image else args.prompt

    with report_failure("streaming completion" if args.stream else "completion"), blaming_the_flag(parser, args):
        params = flags.sampling_params(args)
        with flags.load_model(args) as llm, renaming(image_error_labels(prompt)):
            if args.stream and args.repeat > 1:
                report("--repeat with --stream not supported; using 1")
            if args.stream:
                text = _stream(llm, prompt, params, lora)
            else:
                text = _complete(llm, prompt, params, lora, max(args.repeat, 1))
            if not (text.strip() or args.image or args.stop) and llm._model.tokenizer_config.get("chat_template"):
                report('the answer is empty, since run applies no chat template; try `tokenmill chat MODEL "question"`')


def _complete(llm: LLM, prompt: str | Conversation, params: SamplingParams, lora: str | None, runs: int) -> str:
    for run in range(1, runs + 1):
        start, before = time.perf_counter(), llm._model.engine.stats().acceptance
        if isinstance(prompt, str):
            [result] = llm.generate(prompt, params, lora=lora)
        else:
            [result] = llm.chat(prompt, params, lora=lora)
        seconds = time.perf_counter() - start
        [output] = result.outputs
        if run == 1:
            print(output.text, flush=True)
        report(
            f"run={run}/{runs} finish_reason={output.finish_reason} "
            f"prompt_tokens={len(result.prompt_token_ids)} completion_tokens={len(output.token_ids)} "
            f"secs={seconds:.3f} tok_s={len(output.token_ids) / seconds:.3f}"
            + (_describe_drafts(before, llm._model.engine.stats().acceptance) if llm._model.options.speculation else "")
        )
    return output.text


def _describe_drafts(before: Acceptance | None, after: Acceptance | None) -> str:
    if not (before and after):
        return ""
    drafted, accepted = after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens
    return f" drafted_tokens={drafted} accepted_tokens={accepted} acceptance={accepted / max(drafted, 1):.3f}"


def _stream(llm: LLM, prompt: str | Conversation, params: SamplingParams, lora: str | None) -> str:
    pieces = []
    try:
        for delta in llm.stream(prompt, params, lora=lora):
            print(delta.text, end="", flush=True)
            pieces.append(delta.text)
        return "".join(pieces)
    finally:
        print(flush=True)
