"""How long the reader takes on an XCP-D folder, on single matrices and on images.

python -m benchmarks.reading FOLDER [--subjects 1000] [--images 40]

The files are simulated once. To time another checkout, put it first on PYTHONPATH and use `python -P`.
"""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np

from cortexserve.connectomes.reader import read_connectomes
from tests.support import connectome_files as simulated

DIFFERENT = 10


def write_inputs(folder: Path, subjects: int, images: int) -> None:
    import nibabel

    # 100 parcels on a grid the size of MNI space at 4 mm.
    labels = np.pad(np.arange(1, 101).reshape(5, 5, 4).repeat(7, 0).repeat(9, 1).repeat(9, 2), 5)
    nibabel.Nifti1Image(labels.astype(np.int16), np.diag([4.0, 4, 4, 1])).to_filename(folder / "atlas.nii")
    for kind in ("csv", "npy", "images"):
        (folder / kind).mkdir()
    for number in range(subjects):
        subject, first = f"sub-{number}", f"sub-{number % DIFFERENT}"
        run = folder / "xcp_d" / subject / "func"
        if number < DIFFERENT:
            simulated.write_xcpd_run(run, f"{subject}_task-rest", simulated.series_of(number, 200))
            simulated.write_table(folder / f"csv/{subject}.csv", simulated.r_matrix(number))
            np.save(folder / f"npy/{subject}.npy", simulated.r_matrix(number))
            continue
        run.mkdir(parents=True)
        for path in (folder / "xcp_d" / first / "func").iterdir():
            (run / path.name.replace(first, subject)).hardlink_to(path)
        for kind in ("csv", "npy"):
            shutil.copy(folder / kind / f"{first}.{kind}", folder / kind / f"{subject}.{kind}")
    image = simulated.write_bold(
        folder / "images/sub-0_bold.nii.gz", folder / "atlas.nii", simulated.series_of()
    )
    for number in range(1, images):
        image.with_name(f"sub-{number}_bold.nii.gz").hardlink_to(image)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--subjects", type=int, default=1000)
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--only", nargs="*", default=["xcp_d", "csv", "npy", "images"])
    options = parser.parse_args()
    if not options.folder.exists():
        options.folder.mkdir(parents=True)
        write_inputs(options.folder, options.subjects, options.images)
    for kind in options.only:
        start = time.perf_counter()
        cohort, unreadable = read_connectomes(options.folder / kind, atlas_image=options.folder / "atlas.nii")
        seconds = time.perf_counter() - start
        print(f"{kind}: {len(cohort):,} scans, {len(unreadable)} unreadable, {seconds:.2f} s")


if __name__ == "__main__":
    main()
