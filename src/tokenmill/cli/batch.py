"""Answer a JSONL file of requests in OpenAI's batch format. Run it again to go on from where it stopped."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tokenmill.api.client import load
from tokenmill.checkpoint.files import user_path
from tokenmill.checkpoint.local.model import location
from tokenmill.checkpoint.opening import locate
from tokenmill.cli import flags
from tokenmill.cli.batch_files import BatchFiles
from tokenmill.cli.reporting import CommandError, report, report_failure
from tokenmill.models.building import check_runnable
from tokenmill.server.batch import answer_rows
from tokenmill.server.served_model import ServedModel


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser("batch", "MODEL -i IN.jsonl -o OUT.jsonl [flags]", __doc__)
    parser.add_argument("-i", "--input-file", required=True, metavar="FILE", help="a request on each line")
    parser.add_argument("-o", "--output-file", required=True, metavar="FILE", help="gains a line for each request")
    args = parser.parse(arguments)
    with report_failure("batch"), ExitStack() as stack:
        options, requests, answers = flags.options(args), user_path(args.input_file), user_path(args.output_file)
        if not requests.is_file():
            raise CommandError(f"{requests} is not a file; check the path")
        model = locate(args.model, options, check_runnable)
        identity = str(location(model.path)) if model.source == "folder" else model.name
        files = stack.enter_context(closing(BatchFiles(requests, answers, identity)))
        if files.num_done:
            report(f"{files.num_done} of {files.num_rows} requests are answered already")
        if files.num_done < files.num_rows:
            report(f"loading model from {args.model}")
            with report_failure("model load"):
                loaded = load(args.model, options)
            with closing(loaded.engine):
                asyncio.run(_run(ServedModel(loaded, [args.model]), files))
        report(f"{args.output_file} has {files.num_done} rows, of which {files.num_failed} are errors")


async def _run(model: ServedModel, files: BatchFiles) -> None:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty(), refresh_per_second=2) as bar:
        task = bar.add_task("requests", total=files.num_rows, completed=files.num_done)
        async for row in answer_rows(model, files.unanswered()):
            files.write(row)
            bar.advance(task)
