"""The service's fixed limits, which the client keeps to. docs/reliability.md lists them for users."""

from cortexserve.errors import LimitError

MIB = 2**20

JSON_BYTES = 32 * MIB
BINARY_BYTES = 256 * MIB
BYTES_IN_FLIGHT = 1024 * MIB
FRAME_BYTES = MIB

DECODE_BINS = 1_000_000
DECODE_VALUES = 32_000_000
CALIBRATION_BINS = 200_000
CALIBRATION_WINDOWS = 4096
REPEAT_BINS = 256
RECENT_BINS = 128
FEEDBACK_S = 10
HISTORY = 10
LAST_START = 2**53
NAME_LENGTH = 128

SUBJECTS = 20_000
SITE_SUBJECTS = 2_000
REPORT_SUBJECTS = 5_000
REPORTS_AT_ONCE = 3
RECONSTRUCTIONS = 1_000
TIME_POINTS = 20_000
TOP_EDGES = 5_000
EMBEDDING_WIDTH = 1_024
PHENOTYPE_COLUMNS = 1_000
ID_LENGTH = 512
STORED_SITES = 1_000

UPLOAD_FILES = 5_000
UNPACKED_BYTES = 256 * MIB
IMAGE_BYTES = 2048 * MIB
TABLE_BYTES = ATLAS_BYTES = 64 * MIB
PHENOTYPE_BYTES = 16 * MIB

WAITING_PER_SESSION = 256
WAITING_IN_BACKGROUND = 256

STALE_AFTER_S = 12 * 3600
STALLED_UPLOAD_S = 60
STALLED_ANSWER_S = 30
SHUTDOWN_S = 10


def check_body(size: int, limit: int) -> None:
    if size > limit:
        remedy = (
            ", or send /decode and /abide a .npy body as application/x-npy" if limit == JSON_BYTES else ""
        )
        raise LimitError(f"The body is over the limit of {limit // MIB} MiB: split it{remedy}.")
