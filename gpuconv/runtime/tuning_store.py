"""The file of tuning results. docs/tuning.md gives its format, which users rely on."""

from gpuconv.compiler import source_digest
from gpuconv.runtime.record_file import RecordFile
from gpuconv.target import Target, Winner

FILE = RecordFile(
    topic="tuning",
    setting="GPUCONV_TUNING_FILE",
    version=1,
    identity=("gpu", "source", "problem"),
    is_complete=lambda record: isinstance(record.get("candidate"), str),
)


def winners_for(target: Target) -> frozenset[Winner]:
    """Those for this model of GPU and the present kernels. A bad store gives none, and warns."""
    return frozenset(
        Winner(record["problem"], record["candidate"])
        for record in FILE.usable_records()
        if record["gpu"] == target.model and record["source"] == source_digest()
    )


def save(target: Target, winner: Winner, median_us: float) -> None:
    key = {"gpu": target.model, "source": source_digest(), "problem": winner.problem}
    FILE.update(key, lambda _: {"candidate": winner.candidate, "median_us": round(median_us, 2)})
