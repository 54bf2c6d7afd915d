"""The command line. Commands import what they need when they run, so that `--help` is instant."""

import argparse
import ctypes
import gc
import json
import logging
import os
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from edet.errors import EdetError

if TYPE_CHECKING:
    from edet.report.tables import Scores

log = logging.getLogger("edet")

_RUN_HELP = "a run folder, a Hugging Face hub id, or a folder of published weights"


def main(argv: Sequence[str] | None = None) -> int:
    return _run(_parser(), argv)


def eval_osod(argv: Sequence[str] | None = None) -> int:
    """scripts/eval_osod.py: `edet eval`, laid out as the EOD paper's Tables 1 and 2."""
    parser = argparse.ArgumentParser(description="Score an open-set detector beside the EOD paper's Tables 1 and 2.")
    _add_scoring_arguments(parser, "a run folder (default: runs/eod_voc)")
    parser.set_defaults(command=_eval_osod)
    return _run(parser, argv)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="edet", description="Object detectors that know how sure they are.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("list", help="list the shipped experiments").set_defaults(command=_list)

    show = commands.add_parser("show", help="print an experiment's resolved configuration")
    train = commands.add_parser("train", help="train an experiment, or resume it")
    for command, action in ((show, _show), (train, _train)):
        command.add_argument(
            "experiment",
            metavar="EXP",
            help="a shipped name, a YAML file, or your data as yolo:PATH (or coco, voc, kitti)",
        )
        _add_overrides(command, "such as train.steps=100")
        command.set_defaults(command=action)
    train.add_argument("--out", metavar="RUN", help="the run folder (default: runs/EXP)")

    evaluate = commands.add_parser("eval", help="score a run or saved result files")
    _add_scoring_arguments(evaluate, _RUN_HELP)
    evaluate.set_defaults(command=_eval)

    predict = commands.add_parser("predict", help="detect objects in images")
    predict.add_argument("run", metavar="RUN", help=_RUN_HELP)
    predict.add_argument(
        "images", nargs="+", type=Path, metavar="IMAGE_OR_FOLDER", help="folders are searched in depth"
    )
    predict.add_argument("--out", required=True, type=Path, metavar="DIR", help="for detections.json and pictures/")
    predict.add_argument("--min-score", type=_score, metavar="S", help="default: list all, and draw the best")
    _add_model_arguments(predict)
    predict.set_defaults(command=_predict)

    calibrate = commands.add_parser("calibrate", help="fit unknown flags, scores and box intervals to held-out images")
    calibrate.add_argument("run", metavar="RUN", help="a run folder, which keeps the fit")
    calibrate.add_argument("--data", nargs="+", metavar="NAME:SPLIT", help="default: the run's validation splits")
    calibrate.add_argument(
        "--flag-rate",
        type=float,
        metavar="R",
        help="the share of known objects to call unknown (default: 0.05, or 0 for a model that never says unknown)",
    )
    calibrate.add_argument("--scores", choices=("isotonic", "platt", "raw"), help="default: isotonic")
    calibrate.add_argument("--intervals", choices=("spread", "size"), help="what they scale with (default: spread)")
    _add_model_arguments(calibrate, raw=False)
    calibrate.set_defaults(command=_calibrate)

    report = commands.add_parser("report", help="write one HTML page on how far runs can be trusted")
    report.add_argument("runs", nargs="+", metavar="RUN", help=_RUN_HELP)
    report.add_argument("--out", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html")
    report.add_argument("--data", metavar="NAME:SPLIT", help="default: a test split of the first run")
    _add_model_arguments(report)
    report.set_defaults(command=_report)

    export = commands.add_parser("export", help="write a run as one ONNX file, calibration included")
    export.add_argument("run", metavar="RUN", help=_RUN_HELP)
    export.add_argument("--out", type=Path, default=Path("model.onnx"), metavar="FILE", help="default: model.onnx")
    export.add_argument("--level", type=float, default=0.9, metavar="P", help="of the box intervals (default: 0.9)")
    _add_model_arguments(export, device=False)
    export.set_defaults(command=_export)

    table = commands.add_parser("table", help="train, score and print a table beside its published figures")
    table.add_argument("table", metavar="TABLE", help="a shipped name, such as eod_1, or a YAML file")
    _add_overrides(table, "for every run, such as runtime.workers=4")
    table.add_argument("--seeds", type=int, default=1, metavar="N", help="show the mean and spread of N seeds")
    table.add_argument("--small", action="store_true", help="use the small recipes and splits")
    table.add_argument("--dry", action="store_true", help="only list the runs, the data and what is missing")
    table.add_argument("--finished", action="store_true", help="train nothing, and show the runs that have ended")
    table.add_argument("--runs", type=Path, default=Path("runs"), metavar="DIR", help="default: runs")
    table.add_argument("--json", action="store_true", help="print each seed's figures as one JSON object instead")
    table.set_defaults(command=_table)

    data = commands.add_parser("data", help="download or check data sets").add_subparsers(
        required=True, metavar="ACTION"
    )
    download = data.add_parser("download", help="fetch public data into EDET_DATA")
    download.add_argument("names", nargs="*", metavar="NAME[:SPLIT]", help="voc2007, voc2012, coco, voc_coco or kitti")
    download.add_argument(
        "--for", dest="experiment", nargs="+", metavar="EXP", help="the training data of EXP [key=value ...]"
    )
    download.set_defaults(command=_download)
    check = data.add_parser("check", help="check a split's labels and images")
    check.add_argument("names", nargs="+", metavar="NAME:SPLIT")
    check.set_defaults(command=_check)
    return parser


def _add_overrides(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=help_text)


def _add_model_arguments(parser: argparse.ArgumentParser, device: bool = True, raw: bool = True) -> None:
    if device:
        parser.add_argument("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--best", action="store_true", help="use the best weights on validation, not the final ones")
    if raw:
        parser.add_argument("--raw", action="store_true", help="leave out the run's calibration")


def _add_scoring_arguments(parser: argparse.ArgumentParser, run_help: str) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help=run_help)
    _add_overrides(parser, "test-time settings, such as model.head.foreground_threshold=0.05")
    parser.add_argument("--detections", metavar="PATH", help="score VOC or KITTI result files, or a COCO results JSON")
    parser.add_argument(
        "--data", nargs="+", action="extend", metavar="NAME:SPLIT", help="default: the run's test splits"
    )
    parser.add_argument(
        "--thresholds-from", metavar="NAME:SPLIT", help="other images, to fit LaECE's and LRP's thresholds"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, to stdout")
    _add_model_arguments(parser)


def _score(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("scores lie between 0 and 1")
    return float(text)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _run(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    args, extra = parser.parse_known_args(argv)
    # argparse stops collecting positionals at the first option, but overrides may come after --out.
    if extra and (not hasattr(args, "overrides") or any(word.startswith("-") or "=" not in word for word in extra)):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    args.overrides = [*getattr(args, "overrides", []), *extra]
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO if _is_first_rank() else logging.ERROR)
    try:
        args.command(args)
    except (EdetError, OSError) as error:
        print(f"edet: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and faulting it in again costs a tenth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)


def _list(_args: argparse.Namespace) -> None:
    from edet.config import load_config, shipped_experiments

    for name in shipped_experiments():
        print(f"{name:<28} {load_config(name).description}")


def _show(args: argparse.Namespace) -> None:
    from edet.config import load_config
    from edet.engine.sources import with_architecture

    config = load_config(args.experiment, args.overrides)
    try:
        config = with_architecture(config)
    except EdetError as error:
        log.warning("The architecture shown is the default one, as model.weights cannot be read. %s", error)
    print(config.to_yaml(), end="")


def _train(args: argparse.Namespace) -> None:
    from edet.engine.training import train_and_test
    from edet.report.tables import summary_table

    keep_freed_memory()
    _, all_scores = train_and_test(args.experiment, args.overrides, args.out)
    if all_scores and _is_first_rank():
        print(summary_table(all_scores))


def _scores(args: argparse.Namespace) -> list[Scores]:
    # --data takes every word after it, overrides included.
    args.overrides += [word for word in args.data or () if re.match(r"[\w.]+=", word)]
    args.data = [word for word in args.data or () if word not in args.overrides]
    if (args.run is None) == (args.detections is None):
        raise EdetError("Give either a run folder or --detections PATH.")
    if args.detections is not None and not args.data:
        raise EdetError("--detections needs --data NAME:SPLIT, the split that they were made on.")
    if args.detections is not None and args.overrides:
        raise EdetError("Overrides change a model's predictions, so they cannot apply to --detections.")
    if args.detections is not None:
        from edet.engine.scoring import score_files

        gc.disable()  # millions of small objects and no cycles: looking for those is a sixth of the time
        try:
            return score_files(args.detections, args.data, args.thresholds_from)
        finally:
            gc.enable()
    from edet.engine.evaluation import score_run

    keep_freed_memory()
    return score_run(args.run, args.data, args.device, args.best, args.overrides, args.thresholds_from, args.raw)


def _print_scores(all_scores: list[Scores], as_json: bool, epilogue: str = "") -> None:
    from edet.report.tables import per_class_table, protocol_notes, summary_table

    if not _is_first_rank():
        return
    if as_json:
        log.info("%s", protocol_notes(all_scores))
        print(json.dumps({scores.split: scores.metrics for scores in all_scores}))
    else:
        print(*map(per_class_table, all_scores), summary_table(all_scores) + epilogue, sep="\n\n")


def _eval(args: argparse.Namespace) -> None:
    _print_scores(_scores(args), args.json)


def _eval_osod(args: argparse.Namespace) -> None:
    from edet.report.eod_paper import PAPER_SPLITS, paper_tables

    if args.run is None and args.detections is None:
        args.run = "runs/eod_voc"
        if not Path(args.run).exists():
            raise EdetError("There is no runs/eod_voc. Train it with `make train EXP=eod_voc`, or name another run.")
    all_scores = _scores(args)
    if any(scores.split in PAPER_SPLITS for scores in all_scores):
        epilogue = paper_tables(all_scores, f"{Path(args.run or args.detections).name} (measured)")
    else:
        epilogue = "These are not the paper's splits, so no published figure is comparable."
    _print_scores(all_scores, args.json, f"\n\n{epilogue}")


def _predict(args: argparse.Namespace) -> None:
    from edet.engine.predict_files import predict_files
    from edet.engine.predictor import load

    keep_freed_memory()
    predict_files(load(args.run, args.device, args.best, raw=args.raw), args.images, args.out, args.min_score)


def _calibrate(args: argparse.Namespace) -> None:
    from edet.engine.calibrating import calibrate

    keep_freed_memory()
    calibrate(args.run, args.data, args.flag_rate, args.scores, args.intervals, args.device, args.best)


def _report(args: argparse.Namespace) -> None:
    from edet.engine.reporting import write_report

    keep_freed_memory()
    write_report(args.runs, args.out, args.data, args.device, args.best, args.raw)


def _export(args: argparse.Namespace) -> None:
    from edet.engine.predictor import load

    try:
        from edet.engine.export import export
    except ModuleNotFoundError as error:
        raise EdetError(f"Exporting needs {error.name}. Install edet's onnx extra: pip install '.[onnx]'") from error
    export(load(args.run, "cpu", args.best, raw=args.raw), args.out, args.level)


def _table(args: argparse.Namespace) -> None:
    from edet.engine.table import TableMaker

    keep_freed_memory()
    maker = TableMaker(args.table, args.runs, args.seeds, args.small, args.overrides)
    comparison = None if args.dry else maker.fill(train=not args.finished)
    if not _is_first_rank():
        return
    if comparison is None:
        return print(maker.describe())
    print(json.dumps(comparison.figures()) if args.json else f"{comparison.markdown()}\n\n{comparison.latex()}")
    log.info("Saved as %s.md, .tex and .json", maker.saved_as)
    if comparison.gaps:
        raise EdetError("The table is not whole, for the reasons above.")


def _download(args: argparse.Namespace) -> None:
    from edet.config import load_config
    from edet.data.download import download

    names = [
        *args.names,
        *(load_config(args.experiment[0], args.experiment[1:]).data_to_learn if args.experiment else ()),
    ]
    if not names:
        raise EdetError("Name what to download: voc2007, voc2012, coco, voc_coco, kitti, a NAME:SPLIT, or --for EXP.")
    download(names)
    log.info("In place: %s", ", ".join(names))


def _check(args: argparse.Namespace) -> None:
    from edet.data.catalog import Catalog
    from edet.data.checks import describe, read_checked

    for split in read_checked(Catalog(), args.names):
        print(f"{split.name} is sound: {describe(split.records, split.classes)}")
