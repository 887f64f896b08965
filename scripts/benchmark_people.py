#!/usr/bin/env python3
"""Benchmarks HMR data loading: tar shards against webdataset, and start-up on large datasets."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from webdataset import TarWriter

from harness.programs import (
    BUILD_DIRECTORY,
    Baton,
    Command,
    get_python_environment,
    run_command,
    write_config,
)
from reference.shards import BATCH_SIZE, IMAGE_SIZE

COCO_KEYPOINT_INDICES = [0, 16, 15, 18, 17, 34, 33, 35, 32, 36, 31, 28, 27, 29, 26, 30, 25]
BATON = Baton(BUILD_DIRECTORY / "baton", BUILD_DIRECTORY / "examples" / "export")
# A model that takes negligible time and memory.
SETTINGS = {"TRAIN.BATCH_SIZE": BATCH_SIZE, "MODEL.BACKBONE.NUM_LAYERS": 18, "MODEL.IMAGE_SIZE": 32}
BLANK_JPEG = cv2.imencode(".jpg", np.zeros((64, 64, 3), np.uint8))[1].tobytes()

Record = tuple[bytes, list[dict[str, Any]]]


def create_person(annotation: dict[str, Any]) -> dict[str, Any]:
    """Converts a COCO annotation to the format of HMR 2.0's shards, with dummy SMPL parameters."""
    x, y, width, height = annotation["bbox"]
    keypoints = np.zeros((44, 3))
    keypoints[COCO_KEYPOINT_INDICES] = np.reshape(annotation["keypoints"], (17, 3)).clip(
        max=[1e6, 1e6, 1]
    )
    arrays: dict[str, Any] = {
        "center": [x + width / 2, y + height / 2],
        "scale": [1.2 * width / 200, 1.2 * height / 200],
        "keypoints_2d": keypoints,
        "keypoints_3d": np.linspace([0, 0, 0, 1], [1, 1, 1, 1], 44),
        "body_pose": np.full(72, 0.1),
        "betas": np.zeros(10),
        "has_body_pose": 1,
        "has_betas": 1,
    }
    extra = {"fitting_loss": np.array({"reprojection_loss": 100.0})}
    return {key: np.array(value, np.float32) for key, value in arrays.items()} | {
        "extra_info": extra
    }


def read_coco_records(coco: Path) -> Iterator[Record]:
    for file in sorted(coco.glob("annotations/person_keypoints_*.json")):
        content = json.loads(file.read_text())
        people = [item for item in content["annotations"] if item["num_keypoints"] > 4]
        for image in content["images"][:1000]:
            if image_people := [
                create_person(item) for item in people if item["image_id"] == image["id"]
            ]:
                yield (
                    (coco / file.stem.split("_")[-1] / image["file_name"]).read_bytes(),
                    image_people,
                )


def write_shard(path: Path, records: list[Record]) -> Path:
    """Writes about 1,000 records, as upstream's shards have."""
    with TarWriter(str(path)) as writer:
        for key, (image, people) in enumerate(records * -(-1000 // len(records))):
            writer.write({"__key__": f"{key:06}", "jpg": image, "data.pyd": people})
    return path


def write_case_config(directory: Path, entry: dict[str, Any], **settings: Any) -> Path:
    data = {f"DATASETS.TRAIN.BENCH.{key}": value for key, value in entry.items()}
    return write_config(directory / "case.toml", SETTINGS | data | settings)


def create_bench_command(config: Path, mode: str, seconds: float) -> Command:
    return BATON.create_command(
        config, "--json", "--seconds", str(seconds), subcommand=["bench", mode]
    )


class Measurement(NamedTuple):
    images_per_second: float
    seconds: float
    peak_mb: int
    # (seconds since the start, resident MB)
    resident: list[tuple[float, int]]


def measure_command(command: Command) -> Measurement:
    """Polls /proc, since the peak that `run_command` reports includes this process's PyTorch."""
    start, peak, resident = time.perf_counter(), 0, []
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=get_python_environment()) as process:
        while process.poll() is None:
            time.sleep(0.02)
            status = Path(f"/proc/{process.pid}/status").read_text()
            if sizes := [int(kb) // 1024 for kb in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)]:
                peak = sizes[0]
                resident.append((time.perf_counter() - start, sizes[1]))
        if process.returncode != 0:
            raise subprocess.CalledProcessError(process.returncode, command)
        rate = json.loads(process.communicate()[0].splitlines()[-1])["images_per_second"]
    return Measurement(rate, time.perf_counter() - start, peak, resident)


def benchmark_throughput(directory: Path, arguments: argparse.Namespace) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    per_image_records = list(read_coco_records(arguments.coco))
    per_person_records = [
        (image, [person]) for image, people in per_image_records for person in people
    ]
    for records in (per_person_records, per_image_records):
        shard = write_shard(directory / "0.tar", records)
        settings = {"MODEL.IMAGE_SIZE": IMAGE_SIZE, "GENERAL.NUM_WORKERS": 0}
        config = write_case_config(directory, {"TYPE": "ImageDataset", "URLS": shard}, **settings)
        augmentation = json.dumps(BATON.resolve_config(config)["DATASETS"]["CONFIG"])
        seconds = arguments.seconds
        script = (sys.executable, "-m", "reference.shards")
        reference_command: Command = [*script, shard, str(seconds), augmentation]
        packs = directory / f"packs-{len(records)}"
        run_command(BATON.create_command(config, "--out", str(packs), subcommand=["pack"]))
        baton_command = create_bench_command(config, "loader", seconds)
        commands = {
            "webdataset": reference_command,
            "Baton": baton_command,
            "Baton, packed": [*baton_command, f"DATASETS.PACKS={packs}"],
        }
        rounds = [
            [measure_command(command) for command in commands.values()]
            for _ in range(arguments.rounds)
        ]
        rates = np.array(
            [
                [measurement.images_per_second for measurement in round_results]
                for round_results in rounds
            ]
        )
        print(f"{len(per_person_records) / len(records):.1f} people per record")
        for name, rate, first in zip(commands, rates.T, rounds[0], strict=True):
            ratios = rate / rates[:, 0]
            print(
                f"  {name}: {np.median(rate):.0f}/s, {np.median(ratios):.2f}x "
                f"({ratios.min():.2f} to {ratios.max():.2f}), peak {first.peak_mb} MB"
            )


def measure_start_up(title: str, config: Path, seconds: float = 0) -> None:
    """Prints the time to the first batches, and the resident memory in `seconds` of training."""
    start = measure_command(create_bench_command(config, "loader", 0.001))
    line = f"{title}: starts in {start.seconds:.2f} s, peak {start.peak_mb} MB"
    if seconds:
        training = measure_command(create_bench_command(config, "train", seconds))
        # The maximum in each third of the training time.
        training_mb = [
            mb for timestamp, mb in training.resident if timestamp > training.seconds - seconds
        ]
        maxima = (str(third.max()) for third in np.array_split(training_mb, 3))
        line += f"; training {', '.join(maxima)} MB"
    print(line, flush=True)


def create_annotation(image: int) -> dict[str, Any]:
    labels = {"keypoints": [20.5, 30.5, 2] * 17, "bbox": [8.5, 8.5, 40.5, 40.5], "iscrowd": 0}
    return {"id": image, "image_id": image, "category_id": 1, **labels}


def benchmark_shards(directory: Path, arguments: argparse.Namespace) -> None:
    """All shards are symlinks to one file, so the result excludes disk read time."""
    shard = write_shard(directory / "shard", [(BLANK_JPEG, [create_person(create_annotation(0))])])
    for index in range(arguments.shards):
        (directory / f"{index}.tar").symlink_to(shard)
    urls = f"{directory}/{{0..{arguments.shards - 1}}}.tar"
    config = write_case_config(directory, {"TYPE": "ImageDataset", "URLS": urls})
    for title in ("first run", "later runs"):
        measure_start_up(f"{arguments.shards} shards of 1,000 people, {title}", config)
    print(f"index: {sum(f.stat().st_size for f in directory.glob('cache/*/*/*')) / 2**20:.0f} MB")


def benchmark_rows(directory: Path, arguments: argparse.Namespace) -> None:
    name = "person-000000001.jpg"
    (directory / name).write_bytes(BLANK_JPEG)

    def measure_dataset(count: int, dataset_type: str, file: Path) -> None:
        config = write_case_config(
            directory, {"TYPE": dataset_type, "DATASET_FILE": file, "IMG_DIR": directory}
        )
        title = f"{count:,} rows in {file.stat().st_size / 2**20:.0f} MB of {file.suffix[1:]}"
        measure_start_up(title, config, arguments.seconds)

    row: dict[str, Any] = {
        "imgname": np.bytes_(name),
        "center": np.full(2, 32, np.float32),
        "scale": np.float32(48),
        "extra_keypoints_2d": np.tile(np.array([32, 32, 1], np.float32), (19, 1)),
    }
    for count in (1_000, 10**6, 10**7):
        columns: dict[str, Any] = {
            key: np.broadcast_to(value, (count, *value.shape)) for key, value in row.items()
        }
        np.savez(directory / "rows.npz", **columns)
        measure_dataset(count, "ImageDataset", directory / "rows.npz")

    parts = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
    names = ["nose", *(f"{side}_{part}" for part in parts for side in ("left", "right"))]
    image = json.dumps({"id": -1, "file_name": name, "width": 64, "height": 64})
    for count in (10**5, 10**6):
        with (directory / "rows.json").open("w") as file:
            file.write(json.dumps({"categories": [{"id": 1, "keypoints": names}]})[:-1])
            for key, item in (
                ("images", image),
                ("annotations", json.dumps(create_annotation(-1))),
            ):
                file.write(f', "{key}": [{item.replace("-1", "0")}')
                file.writelines("," + item.replace("-1", str(n)) for n in range(1, count))
                file.write("]")
            file.write("}")
        measure_dataset(count, "CocoKeypoints", directory / "rows.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = parser.add_subparsers(required=True)
    case = cases.add_parser("speed", help="tar shard throughput on one core, against webdataset")
    case.add_argument("coco", type=Path, help="the directory that contains annotations/")
    case.add_argument("--rounds", type=int, default=3)
    case.add_argument("--seconds", type=float, default=2)
    case.set_defaults(run=benchmark_throughput)
    case = cases.add_parser("shards", help="start-up on many shards, without and with their index")
    case.add_argument("--shards", type=int, default=4200)
    case.set_defaults(run=benchmark_shards)
    case = cases.add_parser(
        "rows", help="start-up and memory on millions of rows; needs 3 GB of disk"
    )
    case.add_argument("--seconds", type=float, default=4)
    case.set_defaults(run=benchmark_rows)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = f"{directory}/cache"
        arguments.run(Path(directory), arguments)


if __name__ == "__main__":
    main()
