"""In a worker: uploaded files to a cohort, through a folder that lasts only as long as the reading."""

import asyncio
import re
import shutil
import sys
import tempfile
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from app.abide.folders import needing_room
from app.abide.requests import ReadOptions, ReportOptions, Sent
from app.http.errors import invalid
from cortexserve.atlas import Atlas
from cortexserve.cohort import Files, read_files
from cortexserve.connectomes.discovery.filenames import TABLES, extension
from cortexserve.connectomes.formats.images import load_parcel_image
from cortexserve.connectomes.phenotype import read_phenotype
from cortexserve.errors import CortexServeError, InputError, LimitError, as_parameter
from cortexserve.wire import limits
from models.connectome.analysis.selection import read_exclusions

FILE_FIELDS = ("files", "phenotype", "atlas_image", "exclude")
LIST_FIELDS, MOST_FIELDS = ("select", "groups", "covariates"), 64
PACKED = (".npz", ".mat", ".xlsx")
DEEPEST, LONGEST_NAME = 8, 240
SEND_FILES = "Send multipart/form-data with one or more files in the field `files`."

Uploaded = dict[str, list[UploadFile]]


def read_form(sent: Sent, body: bytes, atlas: Atlas, strict: bool) -> tuple[ReadOptions, Files]:
    """With `strict`, an unreadable file is an error. Otherwise it is listed under the name it came with."""
    uploaded, fields = _parse(sent.content_type, body)
    try:
        options = sent.kind.model_validate(sent.query | fields)
    except ValidationError as error:
        raise invalid(error.errors(include_input=False)) from None
    with needing_room(), tempfile.TemporaryDirectory(dir=sent.folder, ignore_cleanup_errors=True) as scratch:
        for file in uploaded["exclude"]:
            if not isinstance(options, ReportOptions):
                raise InputError("Only /abide/report takes `exclude`.")
            options._listed = read_exclusions(_save(file, Path(scratch), "exclude", 1))
        return options, _read(uploaded, Path(scratch), atlas, options, strict)


def _parse(content_type: str, body: bytes) -> tuple[Uploaded, dict[str, Any]]:
    """The files and the other fields. Those that a browser sends empty count as absent."""

    async def whole() -> AsyncGenerator[bytes]:
        yield body

    headers = Headers({"content-type": content_type})
    parser = MultiPartParser(
        headers, whole(), max_files=limits.UPLOAD_FILES, max_fields=MOST_FIELDS, max_part_size=4096
    )
    parser.spool_max_size = len(body)
    try:
        form = asyncio.run(parser.parse())
    except MultiPartException as error:
        if error.message.startswith("Too many files"):
            raise LimitError(f"A request holds at most {limits.UPLOAD_FILES:,} files: split it.") from None
        raise InputError(f"The form cannot be read. {error.message} {SEND_FILES}") from None
    files: Uploaded = {name: [] for name in FILE_FIELDS}
    fields: dict[str, Any] = {}
    for name, value in form.multi_items():
        if not (value if isinstance(value, str) else value.filename or value.size):
            continue
        if isinstance(value, str) == (name in files):
            raise InputError(f"Files go in the fields {', '.join(FILE_FIELDS)}, and nothing else does.")
        if isinstance(value, str):
            fields[name] = [*fields.get(name, ()), value] if name in LIST_FIELDS else value
        else:
            files[name].append(value)
    scans, *others = files.values()
    if not scans or max(map(len, others)) > 1:
        raise InputError(f"{SEND_FILES} `phenotype`, `atlas_image` and `exclude` each take at most one.")
    return files, fields


def _read(uploaded: Uploaded, scratch: Path, atlas: Atlas, options: ReadOptions, strict: bool) -> Files:
    paths = [_save(file, scratch, "upload", number) for number, file in enumerate(uploaded["files"], 1)]
    labels = {path.name: f"File {number}" for number, path in reversed(list(enumerate(paths, 1)))}
    try:
        table = atlas_image = None
        for file in uploaded["phenotype"]:
            path = _save(file, scratch, "phenotype", 1)
            labels.setdefault(path.name, "The phenotype table")
            table = read_phenotype(
                path, limits.PHENOTYPE_BYTES, id_column=options.id_column, site_column=options.site_column
            )
        for file in uploaded["atlas_image"]:
            _check_atlas(atlas_image := _save(file, scratch, "atlas", 1))
        files = read_files(
            paths,
            table,
            **options.model_dump(include=set(ReadOptions.model_fields)),
            atlas=atlas,
            atlas_image=atlas_image,
            limit=_unpacked_limit(paths),
            strict=strict,
            spell=as_parameter,
        )
    except CortexServeError as error:
        # A refusal may reach a proxy's log, so it holds neither a file's name nor anything from inside one.
        error.quote = ""
        raise error.at(*(labels.get(place, place) for place in error.places)) from None
    files.rename(lambda file: "/".join(Path(file).relative_to(scratch).parts[1:]))
    return files


def _save(file: UploadFile, scratch: Path, folder: str, number: int) -> Path:
    """Keep the name and its folders, which tell the reader a file's subject, run and companions."""
    name = re.sub(r"[\x00-\x1f\x7f:]", "_", file.filename or "")
    parts = [part for part in re.split(r"[/\\]", name) if part.strip(". ")][-DEEPEST:] or ["unnamed"]
    parts = [part.encode(errors="replace")[-LONGEST_NAME:].decode(errors="ignore") for part in parts]
    if sys.platform == "win32":
        parts = [re.sub(r'[<>"|?*]|[. ]$', "_", part) for part in parts]
        parts = ["_" * Path(part).is_reserved() + part for part in parts]
    path = scratch.joinpath(folder, *parts)
    if extension(path) in TABLES and (file.size or 0) > limits.TABLE_BYTES:
        raise LimitError(f"A table holds at most {limits.TABLE_BYTES // limits.MIB} MiB: save it as .npy.")
    if path.exists() or any(parent.is_file() for parent in path.parents):
        path = scratch.joinpath(f"{folder}-{number}", *parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as copy:
        shutil.copyfileobj(file.file, copy)
    file.file.close()
    return path


def _check_atlas(path: Path) -> None:
    """The reader's own limit on an atlas is far larger."""
    try:
        load_parcel_image(path, limits.ATLAS_BYTES)
    except CortexServeError as error:
        raise error.within("The atlas image") from None


def _unpacked_limit(paths: Sequence[Path]) -> int:
    """Files that unpack into memory share one allowance. An image is read a few volumes at a time."""
    packed = sum(extension(path) in PACKED for path in paths)
    return limits.UNPACKED_BYTES // packed if packed else limits.IMAGE_BYTES
