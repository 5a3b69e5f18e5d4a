"""The command line. Heavy imports wait until a command needs them, so that --help is instant."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from samestep.configs import Ending, Refusal, familiar
from samestep.launch.process import import_quickly, libraries_of, quieten_libraries
from samestep.trainer.logs.terminal import say

if TYPE_CHECKING:
    from samestep.configs import Config
    from samestep.launch.script import Script

_ABOUT = """State the global batch, and every machine takes the same optimizer step.

  samestep train classification             try a recipe
  samestep train my.yaml --gpus 4           train on 4 GPUs; the same command resumes
  samestep train my.yaml --cpu              train on the CPU, with or without a GPU
  samestep train my.yaml optim.lr=3e-5      override any setting
  samestep train train.py --gpus 4 -- ARGS  launch a script of your own
  samestep train my.yaml --hosts a,b        train on several machines, over ssh
  samestep sweep my.yaml seed=0,1,2         train a grid of settings
  samestep status                           see how the runs here are doing"""
_HELP: list[list[str]] = [["-h"], ["--help"], []]
_STATUS = "exit status: 0 done, 1 crashed, 2 refused, 75 stopped by a signal and saved"


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser, words = _parser(), list(sys.argv[1:] if argv is None else argv)
    # The flags after `convert` are another program's.
    own = words[:1] if words[:1] == ["convert"] and words[1:2] not in _HELP else words
    # So are those after the -- that follows a script.
    end = own.index("--") if "--" in own and any(word.endswith(".py") for word in own[: own.index("--")]) else len(own)
    args, rest = parser.parse_known_args(own[:end], argparse.Namespace(script_arguments=own[end + 1 :]))
    # argparse stops collecting key=value words at the first flag.
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        flags = [word.partition("=")[0] for word in rest if word.startswith("-")] or rest
        advice = "".join(f"\n  {flag}: {found}" for flag in flags if (found := familiar.advice(flag)))
        if getattr(args, "config", "").endswith(".py"):
            advice = " The script's own arguments go after --."
        parser.error(f"unrecognized arguments: {' '.join(flags)}. Settings are written as key=value.{advice}")
    if rest:
        args.overrides += rest
    try:
        sys.exit(args.handler(args, words))
    except Ending as ending:
        say(str(ending), sys.stderr)
        sys.exit(ending.status)
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "samestep", description=_ABOUT, epilog=_STATUS, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def with_config(
        name: str, about: str, kinds: str = "a YAML file, a recipe, a run's folder or a script"
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.add_argument("config", metavar="CFG", help=kinds)
        command.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="wins over CFG")
        command.add_argument("--cpu", action="store_true", help="use the CPU and no GPU (same as device=cpu)")
        command.add_argument("--gpus", type=_count, metavar="N", help="processes per node, also with --cpu")
        command.set_defaults(handler=_run, debug=False, profile=False, hosts=None, nodes=None)
        return command

    train = with_config("train", "train a model, or resume its run")
    train.add_argument("--debug", action="store_true", help="a short trial run in one process, for breakpoint()")
    train.add_argument("--profile", action="store_true", help="write a trace of three steps to the run's logs")
    for command in train, with_config("eval", "evaluate the run's model"), with_config("predict", "predict data.test"):
        command.add_argument("--hosts", type=_hosts, metavar="A,B", help="machines to run on, over ssh")
        command.add_argument("--nodes", type=_counts, metavar="MIN:MAX", help="go on with as many of them as there are")
    check = with_config("check", "check the config, the data, the batch geometry and the memory without training")
    check.add_argument("--nodes", type=_count, default=1, metavar="M", help="how many nodes to plan for")
    check.add_argument("--json", action="store_true", help="print one JSON object")
    check.add_argument("--verify", action="store_true", help="load the model, and test that the cut does not matter")
    check.add_argument("--rows", type=_count, default=1, metavar="N", help="show N rows as the model gets them")
    check.set_defaults(handler=_check)
    slurm = with_config("slurm", "check, then print or submit an sbatch script")
    slurm.add_argument("--nodes", type=_counts, metavar="M", help="how many nodes to ask for, or a range MIN:MAX")
    slurm.add_argument("--submit", action="store_true", help="hand the script to sbatch")
    slurm.set_defaults(handler=_slurm)
    sweep = with_config(
        "sweep",
        "train a run for each combination of values, as in optim.lr=1e-5,3e-5 seed=0,1",
        "a YAML file or a recipe",
    )
    sweep.add_argument("--jobs", type=_count, metavar="N", help="most runs at a time (default: as many as fit)")
    sweep.add_argument("--slurm", action="store_true", help="submit them as a job array")
    sweep.set_defaults(handler=_sweep)
    status = commands.add_parser("status", help="list the runs under a folder, and how they are doing")
    status.add_argument("folders", metavar="DIR", type=Path, nargs="*", help="default: runs, or else this folder")
    status.add_argument("--json", action="store_true", help="print a list with one object for each run")
    status.set_defaults(handler=_status)
    stop = commands.add_parser("stop", help="have a run, or all runs under a folder, save and stop")
    stop.add_argument("run", metavar="RUN_DIR", type=Path)
    stop.set_defaults(handler=_stop)
    export = commands.add_parser("export", help="turn a checkpoint into a model folder")
    export.add_argument("run", metavar="RUN_DIR", type=Path)
    export.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="model.export_dtype, model.lora.merge"
    )
    export.add_argument("--step", type=_count, help="which checkpoint (default: the best, else the newest)")
    export.add_argument("--to", type=Path, metavar="FOLDER", help="default: RUN_DIR/model")
    export.add_argument("--remote-code", action="store_true", help="run Python code that came with the model")
    export.set_defaults(handler=_export)
    init = commands.add_parser("init", help="copy a recipe and its sample here, for editing")
    init.add_argument("recipe", metavar="RECIPE")
    init.set_defaults(handler=_init)
    report = commands.add_parser("report", help="write one HTML page about runs")
    report.add_argument("runs", metavar="RUN_DIR", type=Path, nargs="+")
    report.add_argument("--to", type=Path, metavar="FILE", help="default: report.html in the first RUN_DIR")
    report.set_defaults(handler=_report)
    convert = commands.add_parser("convert", help="print the config that equals a Hugging Face script's command")
    convert.add_argument("words", metavar="COMMAND", nargs="*", help="the command, or a shell script or JSON file")
    convert.add_argument("--gpus", metavar="N", help="how many GPUs it ran on, if it does not say")
    convert.set_defaults(handler=_convert)
    return parser


def _count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of 1 or more (for no GPU, use --cpu)")
    return int(text)


def _counts(text: str) -> range:
    least, colon, most = text.partition(":")
    if not (counts := range(_count(least), _count(most if colon else least) + 1)):
        raise argparse.ArgumentTypeError(f"{text!r} is no range: write the smaller number first")
    return counts


def _hosts(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if (
        not names
        or len(set(names)) < len(names)
        or not all(re.fullmatch(r"\w[\w.@:%+/\[\]-]*", name) for name in names)
    ):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of different hosts, such as node1,me@node2")
    return names


def _overrides(args: argparse.Namespace) -> list[str]:
    flags = {"device=cpu": args.cpu, "log.profile=true": args.profile}
    return [*args.overrides, *(override for override, given in flags.items() if given)]


def _job(args: argparse.Namespace) -> "tuple[Config, Script | None]":
    from samestep.launch.run_config import config_from
    from samestep.launch.script import Script

    overrides = _overrides(args)
    if not args.config.endswith(".py"):
        return config_from(args.config, overrides, args.command), None
    if args.command not in ("train", "slurm"):
        raise Refusal(
            f"samestep {args.command} needs a config, and {args.config} is a script. "
            f"To try the script, run: samestep train {args.config} --debug"
        )
    script = Script(Path(args.config).expanduser(), overrides, args.script_arguments)
    return script.config(), script


def _run(args: argparse.Namespace, words: list[str]) -> int:
    from samestep.launch.start import start, start_on_hosts
    from samestep.trainer.step.mesh import torchrun_mesh

    config, script = _job(args)
    if not args.debug and (args.hosts or args.nodes):
        return start_on_hosts(args.command, config, args.gpus, script, args.hosts or [], args.nodes)
    if not args.debug:
        return start(args.command, config, args.gpus, words, script)
    if torchrun_mesh():
        raise Refusal("--debug runs in one process. Start it without torchrun.")
    import_quickly("samestep.launch.debug", *libraries_of(config))
    from samestep.launch.debug import debug, debug_script

    if script:
        debug_script(script)
    else:
        debug(config, args.gpus or 1)
    return 0


def _check(args: argparse.Namespace, _: list[str]) -> int:
    config, _script = _job(args)
    import_quickly("samestep.launch.check", *libraries_of(config))
    from samestep.launch.check import check

    facts = check(config, args.gpus or 1, args.nodes, shown=not args.json, verified=args.verify, rows=args.rows)
    if args.json:
        print(json.dumps(facts))
    if not facts["fits"]:
        raise Refusal(facts["problem"])
    return 0


def _slurm(args: argparse.Namespace, _: list[str]) -> int:
    from samestep.launch import slurm
    from samestep.trainer.logs import status

    config, script = _job(args)
    config = slurm.for_cluster(config)
    nodes, gpus = args.nodes or _counts(str(config.slurm.nodes)), args.gpus or config.slurm.gpus
    config = config if script else slurm.checked(config, nodes, gpus)
    file = slurm.write_job(config, nodes, gpus, script)
    if not args.submit:
        print(file.read_text("utf-8"))
        return 0
    print(f"Submitted batch job {(job := slurm.submit(file))}\nIts log will be in {file.parents[1] / 'logs'}")
    if not script:  # whose Loop may have another folder
        status.queue(config, job=job)
    return 0


def _sweep(args: argparse.Namespace, _: list[str]) -> int:
    from samestep.launch.sweep import sweep

    if args.config.endswith(".py"):
        raise Refusal(
            f"samestep sweep needs a config, and {args.config} is a script. Make it a Task, or loop in the shell."
        )
    return sweep(args.config, _overrides(args), args.gpus, args.jobs, args.slurm)


def _status(args: argparse.Namespace, _: list[str]) -> int:
    from samestep.launch import runs

    folders = [folder.expanduser() for folder in args.folders] or [Path("runs" if Path("runs").is_dir() else ".")]
    for missing in (folder for folder in folders if not folder.is_dir()):
        raise Refusal(f"There is no folder {missing}.")
    found = list(dict.fromkeys(run for folder in folders for run in runs.find(folder)))
    statuses = runs.statuses(found)
    if args.json:
        print(runs.as_json(found, statuses))
    else:
        say(
            runs.as_table(list(map(str, found)), statuses)
            if found
            else f"There are no runs under {folders[0].absolute()}",
            sys.stdout,
        )
    return 0


def _stop(args: argparse.Namespace, _: list[str]) -> int:
    from samestep.launch.runs import stop

    stop(args.run.expanduser())
    return 0


def _export(args: argparse.Namespace, _: list[str]) -> int:
    quieten_libraries()
    from samestep.launch.export import export_checkpoint

    export_checkpoint(args.run, args.step, args.to, args.remote_code, args.overrides)
    return 0


def _init(args: argparse.Namespace, _: list[str]) -> int:
    from samestep.launch.init import init

    config = init(args.recipe)
    print(f"Wrote {config} and its sample. Point its paths at your data, then: samestep train {config}")
    return 0


def _report(args: argparse.Namespace, _: list[str]) -> int:
    from samestep.launch.report import default_path, report

    report(args.runs, path := args.to or default_path(args.runs[0]))
    say(f"Wrote {path}", sys.stdout)
    return 0


def _convert(_: argparse.Namespace, words: list[str]) -> int:
    from samestep.launch.convert import convert

    sys.stdout.buffer.write(f"{convert(words[1:])}\n".encode())  # a config is UTF-8 in any locale
    return 0
