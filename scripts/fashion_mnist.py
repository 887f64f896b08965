#!/usr/bin/env python3
"""Writes Fashion-MNIST, or MNIST, as PGM files and the lists train.txt and t10k.txt.

SOURCE holds the four .gz files. Debian's dataset-fashion-mnist puts them in
/usr/share/datasets/fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

IMAGE_SIZE = 28
PGM_HEADER = f"P5 {IMAGE_SIZE} {IMAGE_SIZE} 255\n".encode()


def read_idx(path: Path) -> bytes:
    """Returns the data after the IDX header, which holds the rank and the shape."""
    data = gzip.decompress(path.read_bytes())
    return data[4 + 4 * data[3] :]


def write_split(source_directory: Path, output_directory: Path, split: str) -> None:
    pixels = read_idx(source_directory / f"{split}-images-idx3-ubyte.gz")
    labels = read_idx(source_directory / f"{split}-labels-idx1-ubyte.gz")
    starts = range(0, len(pixels), IMAGE_SIZE**2)
    (output_directory / split).mkdir(parents=True, exist_ok=True)
    with (output_directory / f"{split}.txt").open("w") as list_file:
        for row, (start, label) in enumerate(zip(starts, labels, strict=True)):
            name = f"{split}/{row:05}.pgm"
            (output_directory / name).write_bytes(
                PGM_HEADER + pixels[start : start + IMAGE_SIZE**2]
            )
            print(name, label, file=list_file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("out", type=Path, metavar="OUT")
    arguments = parser.parse_args()
    try:
        for split in ("train", "t10k"):
            write_split(arguments.source, arguments.out, split)
    except OSError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
