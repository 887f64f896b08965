"""Builds Baton for CUDA, and writes one archive with everything that scripts/gpu-check needs.

On the GPU machine: tar -xf baton-gpu.tar.xz && baton-gpu/scripts/gpu-check
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.bundle_layout import BUNDLE_NAME, DATASET_DIRECTORY, PROGRAM_DIRECTORY
from harness.programs import BUILD_DIRECTORY, SCRIPTS_DIRECTORY

MAX_ARCHIVE_MIB = 64
IMAGE_COUNTS = {"train": 160, "val": 48}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-bundle", description=__doc__)
    add_argument = parser.add_argument
    add_argument(
        "output_directory",
        type=Path,
        nargs="?",
        default=BUILD_DIRECTORY.parent / "gpu-bundle",
        metavar="DIRECTORY",
        help=f"where {BUNDLE_NAME}.tar.xz is written (default: target/gpu-bundle)",
    )
    add_argument(
        "--features", default="launcher/libtorch", help="cargo's features (default: %(default)s)"
    )
    add_argument(
        "--photos",
        dest="dataset_directory",
        type=Path,
        metavar="DIRECTORY",
        help="add a subset of the COCO keypoint data in train.json, val.json and images/",
    )
    return parser.parse_args()


def run_cargo(features: str, *arguments: str) -> dict[str, Path]:
    """Returns the executables that cargo built, by target name."""
    # With fewer packages than --workspace, cargo would resolve other features and rebuild.
    command = [os.environ.get("CARGO", "cargo"), *arguments, "--workspace", "--features", features]
    command.append("--message-format=json-render-diagnostics")
    output = subprocess.check_output(command, cwd=SCRIPTS_DIRECTORY.parent, text=True)
    messages = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    return {m["target"]["name"]: Path(m["executable"]) for m in messages if m.get("executable")}


def build_programs(features: str) -> dict[str, Path]:
    programs = run_cargo(features, "build", "--bin", "baton", "--example", "export")
    tests = run_cargo(features, "test", "--lib", "--no-run")
    return {
        "baton": programs["baton"],
        "export": programs["export"],
        "baton_kernels": tests["baton_kernels"],
    }


def copy_dataset_subset(source: Path, destination: Path) -> None:
    """Copies the first annotated images of each split, with their annotations."""
    destination.mkdir()
    for split, count in IMAGE_COUNTS.items():
        dataset = json.loads((source / f"{split}.json").read_text())
        annotated_ids = {annotation["image_id"] for annotation in dataset["annotations"]}
        images = [image for image in dataset["images"] if image["id"] in annotated_ids][:count]
        image_ids = {image["id"] for image in images}
        annotations = [entry for entry in dataset["annotations"] if entry["image_id"] in image_ids]
        subset = dataset | {"images": images, "annotations": annotations}
        (destination / f"{split}.json").write_text(json.dumps(subset))
        for image in images:
            file_name = Path(image["file_name"])
            if file_name.is_absolute() or ".." in file_name.parts:
                sys.exit(f"gpu-bundle: {split}.json: file_name {file_name} is outside images/")
            (destination / "images" / file_name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / "images" / file_name, destination / "images" / file_name)


def write_bundle(root: Path, features: str, dataset_directory: Path | None) -> None:
    (root / PROGRAM_DIRECTORY).mkdir(parents=True)
    if dataset_directory:
        copy_dataset_subset(dataset_directory, root / DATASET_DIRECTORY)
    for name, path in build_programs(features).items():
        subprocess.run(["strip", "-o", root / PROGRAM_DIRECTORY / name, path], check=True)
    for name in ("scripts", "configs"):
        caches = shutil.ignore_patterns("__pycache__", ".*_cache")
        shutil.copytree(SCRIPTS_DIRECTORY.parent / name, root / name, ignore=caches)


def main() -> None:
    arguments = parse_arguments()
    archive = arguments.output_directory / f"{BUNDLE_NAME}.tar.xz"
    with tempfile.TemporaryDirectory(prefix="baton-bundle-") as directory:
        write_bundle(Path(directory, BUNDLE_NAME), arguments.features, arguments.dataset_directory)
        staged_archive = Path(directory, archive.name)
        tar = ["tar", "--create", "--use-compress-program=xz -2 -T0", f"--file={staged_archive}"]
        subprocess.run([*tar, f"--directory={directory}", BUNDLE_NAME], check=True)
        size_mib = staged_archive.stat().st_size / 2**20
        if size_mib > MAX_ARCHIVE_MIB:
            sys.exit(f"gpu-bundle: the archive is {size_mib:.1f} MiB, above {MAX_ARCHIVE_MIB} MiB")
        archive.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staged_archive, archive)
    print(f"{archive} ({size_mib:.1f} MiB)")


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"gpu-bundle: {error}")
