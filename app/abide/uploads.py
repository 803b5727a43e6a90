"""Uploaded files to a cohort, through a private folder that lasts only as long as the reading."""

import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from app.report.inputs import Inputs, ReaderOptions, read_inputs
from cortexserve.atlas import Atlas
from cortexserve.connectomes.discovery import TABLES, extension
from cortexserve.connectomes.formats.images import load_parcel_image
from cortexserve.connectomes.phenotype import read_phenotype
from cortexserve.errors import CortexServeError, InputError, LimitError, UnavailableError
from cortexserve.wire import limits

FILE_FIELDS = ("files", "phenotype", "atlas_image")
PACKED = (".npz", ".mat", ".xlsx")
DEEPEST, LONGEST_NAME = 8, 240

# The reader words these for a terminal, where it helps to quote ids.
WITHOUT_IDS = {
    "no_match": "No row of the phenotype table matches a subject. Name the files and the rows alike.",
    "ambiguous_phenotype": "A subject matches several phenotype rows that differ. Keep one row for each "
    "subject, or tell them apart in a session column.",
}


@dataclass
class Upload:
    files: list[UploadFile]
    phenotype: UploadFile | None
    atlas_image: UploadFile | None
    fields: dict[str, str]


def is_upload(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


@asynccontextmanager
async def uploaded(request: Request) -> AsyncIterator[Upload]:
    """The request's form. Fields that a browser sends empty count as absent."""
    remedy = "Send multipart/form-data with one or more files in the field `files`."
    if not is_upload(request):
        raise InputError(remedy)
    parser = MultiPartParser(
        request.headers, request.stream(), max_files=limits.UPLOAD_FILES, max_fields=32, max_part_size=4096
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        if error.message.startswith("Too many files"):
            raise LimitError(f"A request holds at most {limits.UPLOAD_FILES:,} files: split it.") from None
        raise InputError(f"The form cannot be read. {error.message} {remedy}") from None
    except OSError as error:
        raise _no_room(error) from None
    try:
        files: dict[str, list[UploadFile]] = {name: [] for name in FILE_FIELDS}
        fields = {}
        for name, value in form.multi_items():
            if not (value if isinstance(value, str) else value.filename or value.size):
                continue
            if isinstance(value, str) == (name in files):
                raise InputError(f"Files go in the fields {', '.join(FILE_FIELDS)}, and nothing else does.")
            if isinstance(value, str):
                fields[name] = value
            else:
                files[name].append(value)
        scans, tables, atlases = files.values()
        if not scans or len(tables) > 1 or len(atlases) > 1:
            raise InputError(f"{remedy} `phenotype` and `atlas_image` each take at most one.")
        yield Upload(scans, next(iter(tables), None), next(iter(atlases), None), fields)
    finally:
        await form.close()


def read_upload(upload: Upload, atlas: Atlas, options: ReaderOptions, strict: bool) -> Inputs:
    """With `strict`, an unreadable file is an error. Otherwise it is listed under the name it came with."""
    try:
        with tempfile.TemporaryDirectory(prefix="cortexserve-") as scratch:
            return _read(upload, Path(scratch), atlas, options, strict)
    except OSError as error:
        raise _no_room(error) from None


def as_fields(message: str) -> str:
    """A message that names the command's flags, with a request's fields in their place."""
    message = message.replace("--no-confounds", "confounds=false").replace("--offsets ", "offsets=")
    return message.replace("--atlas-image", "atlas_image").replace("--tr", "tr")


def _read(upload: Upload, scratch: Path, atlas: Atlas, options: ReaderOptions, strict: bool) -> Inputs:
    paths = [_save(file, scratch, "upload", number) for number, file in enumerate(upload.files, 1)]
    names = {path: "/".join(path.relative_to(scratch).parts[1:]) for path in paths}
    labels = {path.name: f"File {number}" for number, path in reversed(list(enumerate(paths, 1)))}
    try:
        table = None
        if upload.phenotype:
            path = _save(upload.phenotype, scratch, "phenotype", 1)
            labels.setdefault(path.name, "The phenotype table")
            table = read_phenotype(path, limits.PHENOTYPE_BYTES)
        if upload.atlas_image:
            options = options._replace(atlas_image=_save(upload.atlas_image, scratch, "atlas", 1))
            _check_atlas(options.atlas_image)
        inputs = read_inputs(paths, table, options, atlas, limit=_unpacked_limit(paths), strict=strict)
    except CortexServeError as error:
        name = next((name for name in labels if error.detail.startswith(f"{name}: ")), "")
        detail = labels.get(name, "") + error.detail.removeprefix(name)
        detail = re.sub(r"names, such as .*, are", "names are", detail)
        raise type(error)(WITHOUT_IDS.get(error.code) or as_fields(detail), error.code) from None
    inputs.unreadable = {names[Path(path)]: as_fields(reason) for path, reason in inputs.unreadable.items()}
    return inputs


def _save(file: UploadFile, scratch: Path, folder: str, number: int) -> Path:
    """Keep the name and its folders, which tell the reader a file's subject, run and companions."""
    name = re.sub(r"[\x00-\x1f\x7f:]", "_", file.filename or "")
    parts = [part for part in re.split(r"[/\\]", name) if part.strip(". ")][-DEEPEST:] or ["unnamed"]
    parts = [part.encode(errors="replace")[-LONGEST_NAME:].decode(errors="ignore") for part in parts]
    path = scratch.joinpath(folder, *parts)
    if extension(path) in TABLES and (file.size or 0) > limits.TABLE_BYTES:
        raise LimitError(f"A table holds at most {limits.TABLE_BYTES // limits.MIB} MiB: save it as .npy.")
    if path.exists() or any(parent.is_file() for parent in path.parents):
        path = scratch.joinpath(f"{folder}-{number}", *parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as copy:
        shutil.copyfileobj(file.file, copy)
    return path


def _check_atlas(path: Path | None) -> None:
    """The reader's own limit on an atlas is far larger."""
    try:
        load_parcel_image(path, limits.ATLAS_BYTES)
    except CortexServeError as error:
        raise type(error)(f"--atlas-image: {error.detail}", error.code) from None


def _unpacked_limit(paths: Sequence[Path]) -> int:
    """Files that unpack into memory share one allowance. An image is read a few volumes at a time."""
    packed = sum(extension(path) in PACKED for path in paths)
    return limits.UNPACKED_BYTES // packed if packed else limits.IMAGE_BYTES


def _no_room(error: OSError) -> UnavailableError:
    return UnavailableError(f"The upload cannot be saved in the temporary folder: {error.strerror}.")
