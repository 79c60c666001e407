"""Download a model from the Hub, so that it starts without the network, and print its path."""

import argparse
from collections.abc import Sequence

from tokenmill.checkpoint.files import user_path
from tokenmill.checkpoint.hub.cache import fetch
from tokenmill.checkpoint.hub.names import is_hub_name
from tokenmill.checkpoint.hub.repository import model_folder, pull
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.cli.flags import UsageParser
from tokenmill.models.building import check_architecture, check_runnable


def main(arguments: Sequence[str]) -> None:
    args = _parse(arguments)
    if args.repository:
        folder = model_folder(user_path(args.repository), args.model)
        path = pull(args.model, folder, overwrite=args.overwrite, revision=args.revision, precheck=check_runnable)
    else:
        path = fetch(args.model, args.revision, args.download_dir, check_runnable)
    checkpoint = open_checkpoint(path)  # it may have been there already, or have a fault that only its end shows
    if not checkpoint.ir_folder:
        check_architecture(checkpoint.config)
    print(path)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = UsageParser("tokenmill pull", "%(prog)s MODEL [flags]", __doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", help="a Hub id, org/repo:QUANT or a link to the Hub; may be given as the first argument")
    add("--revision", metavar="NAME", help="a branch, a tag or a commit (default: main)")
    place = parser.add_mutually_exclusive_group().add_argument
    place("--download-dir", metavar="DIR", help="where Hub models are kept (default: the Hub's cache)")
    place("--repository", metavar="DIR", help="put plain files in DIR/org/name instead")
    add("--overwrite", action="store_true", help="with --repository: replace the model's folder and all that it holds")
    args, others = parser.parse_known_args(arguments)
    if args.model is None and others and not others[0].startswith("-"):
        args.model = others.pop(0)
    if others:
        parser.error(f"unknown argument '{others[0]}'")
    if not args.model:
        parser.error("a model is required, such as org/name")
    if not is_hub_name(args.model):
        parser.error(f"'{args.model}' is not a Hub id; give org/name or org/name:QUANT")
    if args.repository == "":
        parser.error("--repository is empty; name a folder")
    if args.overwrite and not args.repository:
        parser.error("--overwrite needs --repository; to renew a model in the cache, remove it with `tokenmill rm`")
    return args
