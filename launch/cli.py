"""The command line. Heavy imports wait until a command needs them, so that --help is instant."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from samestep.configs.errors import Ending, Refusal

if TYPE_CHECKING:
    from samestep.configs.schema import Config

_ABOUT = """State the global batch, and every machine takes the same optimizer step.

  samestep train classification           try a recipe
  samestep train my.yaml --gpus 4         train on 4 GPUs; the same command resumes
  samestep train my.yaml --cpu            train on the CPU, with or without a GPU
  samestep train my.yaml optim.lr=3e-5    override any setting"""
_STATUS = "exit status: 0 done, 1 crashed, 2 refused, 75 stopped by a signal and saved"


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser, words = _parser(), list(sys.argv[1:] if argv is None else argv)
    args, rest = parser.parse_known_args(words)
    # argparse stops collecting key=value words at the first flag.
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}. Settings are written as key=value.")
    if rest:
        args.overrides += rest
    try:
        sys.exit(args.handler(args, words))
    except Ending as ending:
        print(ending, file=sys.stderr)
        sys.exit(ending.status)
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "samestep", description=_ABOUT, epilog=_STATUS, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def with_config(name: str, about: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.add_argument("config", metavar="CFG", help="a YAML file, or the name of a recipe")
        command.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="wins over CFG")
        command.add_argument("--cpu", action="store_true", help="use the CPU and no GPU (same as device=cpu)")
        command.add_argument("--gpus", type=_count, metavar="N", help="processes per node, also with --cpu")
        command.set_defaults(handler=_run, debug=False)
        return command

    train = with_config("train", "train a model, or resume its run")
    train.add_argument("--debug", action="store_true", help="a short rehearsal in one process, for breakpoint()")
    check = with_config("check", "check the config, the data, the batch geometry and the memory without training")
    check.add_argument("--nodes", type=_count, default=1, metavar="M", help="how many nodes to plan for")
    check.add_argument("--json", action="store_true", help="print one JSON object")
    check.add_argument("--verify", action="store_true", help="load the model, and test that the cut does not matter")
    check.set_defaults(handler=_check)
    with_config("eval", "score data.eval with the run's model")
    with_config("predict", "write predictions for data.test")
    init = commands.add_parser("init", help="copy a recipe and its sample here, for editing")
    init.add_argument("recipe", metavar="RECIPE")
    init.set_defaults(handler=_init)
    return parser


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of 1 or more (for no GPU, use --cpu)")
    return int(text)


def _config(args: argparse.Namespace) -> "Config":
    from samestep.configs.load import load

    return load(args.config, [*args.overrides, *["device=cpu"] * args.cpu])


def _run(args: argparse.Namespace, words: list[str]) -> int:
    from samestep.configs.layout import Place, assigned_place
    from samestep.launch.process import quieten_libraries
    from samestep.launch.worker import work

    config, place = _config(args), assigned_place()
    if place and args.gpus not in (None, place.per_node):
        raise Refusal(f"--gpus is {args.gpus}, but {place.per_node} processes were started per node. Leave it out.")
    if args.debug:
        if place and place.ranks > 1:
            raise Refusal("--debug runs in one process. Start it without torchrun.")
        quieten_libraries()
        from samestep.launch.debug import debug

        debug(config, args.gpus or 1)
        return 0
    if place or (args.gpus or 1) == 1:
        return work(args.command, config, place or Place())
    from samestep.launch.local import launch

    _check_geometry(args.command, config, args.gpus)
    return launch(words, args.gpus, config)


def _check_geometry(command: str, config: "Config", ranks: int) -> None:
    """Refuse a bad batch size before anything is launched. The ranks check the rest, once they have the rows."""
    from samestep.configs.schema import Split
    from samestep.data.geometry import geometry

    wanted: dict[str, list[Split]] = {
        "train": ["train", "eval", "test"],
        "eval": ["eval"],
        "predict": ["test"],
    }
    splits = [split for split in wanted[command] if split == wanted[command][0] or getattr(config.data, split)]
    try:
        geometry(config.batch, ranks, dict.fromkeys(splits, 0))
    except Refusal:
        # Only the task knows its group and the rows, and with them every broken rule.
        from samestep.configs.layout import Layout
        from samestep.launch.process import quieten_libraries

        quieten_libraries()
        from samestep.trainer.job import create_task, prepare_job

        prepare_job(create_task(config), Layout("cpu", ranks, ranks), wanted[command])
        raise


def _check(args: argparse.Namespace, _: list[str]) -> int:
    from samestep.launch.process import quieten_libraries

    config = _config(args)
    quieten_libraries()
    from samestep.launch.check import check

    facts = check(config, args.gpus or 1, args.nodes, shown=not args.json, verified=args.verify)
    if args.json:
        print(json.dumps(facts))
    if not facts["fits"]:
        raise Refusal(facts["problem"])
    return 0


def _init(args: argparse.Namespace, _: list[str]) -> int:
    from samestep.launch.init import init

    config = init(args.recipe)
    print(f"Wrote {config} and its sample. Point its paths at your data, then: samestep train {config}")
    return 0
