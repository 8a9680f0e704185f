"""Atomic writing of a report's files to a directory, never overwriting a file that no report wrote.

The new files and copies of the old ones go to a staging directory, then each new file atomically replaces its old
one. An exception restores the copies. If the process is killed, every file is a complete old or new version, and the
journal in the staging directory lets the next report recognise both.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from epiknot.errors import EpiknotError
from epiknot.report.signals import defer_signals

RECORD_NAME = "settings.json"
"""It lists the report's files, which the next report may then replace."""
_REPORT_FILE_NAME = re.compile(r"report\.html|settings\.json|[a-z_]+\.csv|figures/[a-z0-9-]+\.(png|svg)")
_STAGING_PREFIX = ".epiknot-"
_JOURNAL = "journal.json"
# Threads that write to one directory would otherwise interleave their files.
_WRITE_LOCK = threading.Lock()


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _find_journals(directory: Path) -> list[Path]:
    return list(directory.glob(f"{_STAGING_PREFIX}*/{_JOURNAL}"))


def _read_checksums(directory: Path) -> dict[str, set[str]]:
    """Return the checksums that each file of the last report, or of a killed replacement, may have."""
    checksums = defaultdict(set)
    for path in (directory / RECORD_NAME, *_find_journals(directory)):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            content = path.read_bytes()
            record = json.loads(content)
            if path.name == _JOURNAL:
                entries = record
            elif "epiknot" in record:
                entries = [*record["files"].items(), (RECORD_NAME, compute_checksum(content))]
            else:
                continue
            for name, value in entries:
                if _REPORT_FILE_NAME.fullmatch(name):
                    checksums[name].add(value)
    return dict(checksums)


def validate_directory(directory: Path, names: Iterable[str], inputs: Iterable[Path]) -> dict[str, str]:
    """Return the checksum of each file of an earlier report. Raise EpiknotError if ``names`` cannot be written."""
    nearest = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise EpiknotError(
            f"Cannot write to {directory}, as {nearest} is not a writable directory. Choose another."
        )
    expected = _read_checksums(directory)
    existing_checksums = {}
    for name in sorted({*names, *expected}):
        path = directory / name
        if not os.path.lexists(path):
            continue
        if path.exists() and any(path.samefile(input_path) for input_path in inputs):
            raise EpiknotError(
                f"The report would replace {path}, which it is made from. Choose another directory."
            )
        remedy = "Move it, or choose another directory."
        if name not in expected or path.is_dir():
            raise EpiknotError(f"The report would replace {path}, which no earlier report wrote. {remedy}")
        is_readable = path.is_file() and os.access(path, os.R_OK)
        existing_checksums[name] = compute_checksum(path.read_bytes()) if is_readable else ""
        if existing_checksums[name] not in expected[name]:
            raise EpiknotError(f"The report would replace {path}, which has been edited. {remedy}")
    return existing_checksums


def write_files(
    directory: Path,
    contents: Mapping[str, bytes],
    inputs: Iterable[Path],
    checksums: Mapping[str, str] | None = None,
) -> None:
    """Replace the report in ``directory`` with ``contents``. ``checksums`` has any that are already computed."""
    checksums = checksums or {}
    new_checksums = {
        name: checksums.get(name) or compute_checksum(content) for name, content in contents.items()
    }
    with _WRITE_LOCK:
        old_checksums = validate_directory(directory, contents, inputs)
        stale_journals = _find_journals(directory)
        with defer_signals():
            try:
                with contextlib.ExitStack() as rollback:
                    for path in dict.fromkeys((directory / name).parent for name in contents):
                        for parent in reversed((path, *path.parents)):
                            if not parent.exists():
                                rollback.callback(_remove_if_empty, parent)
                                parent.mkdir(exist_ok=True)
                    _replace_files(directory, contents, old_checksums, new_checksums)
                    rollback.pop_all()
            except OSError as error:
                raise EpiknotError(
                    f"Cannot write to {directory}: {error.strerror}. Close any of its files that are open, or "
                    "choose another directory."
                ) from error
            for journal in stale_journals:
                shutil.rmtree(journal.parent, ignore_errors=True)
            if any(name.startswith("figures/") for name in old_checksums):
                _remove_if_empty(directory / "figures")


def _remove_if_empty(directory: Path) -> None:
    with contextlib.suppress(OSError):
        directory.rmdir()


def _replace_files(
    directory: Path,
    contents: Mapping[str, bytes],
    old_checksums: Mapping[str, str],
    new_checksums: Mapping[str, str],
) -> None:
    staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=directory))
    staged = {name: staging / f"new{index}" for index, name in enumerate(contents)}
    backups = {name: staging / f"old{index}" for index, name in enumerate(old_checksums)}
    started: list[str] = []
    try:
        journal = [*old_checksums.items(), *new_checksums.items()]
        (staging / _JOURNAL).write_text(json.dumps(journal), encoding="utf-8")
        for name, path in staged.items():
            path.write_bytes(contents[name])
        for name, backup in backups.items():
            shutil.copy2(directory / name, backup, follow_symlinks=False)
            if name in staged:
                _copy_permissions(directory / name, staged[name])
        for name in backups | staged:
            started.append(name)
            if name in staged:
                os.replace(staged[name], directory / name)
            else:
                (directory / name).unlink()
    except BaseException:
        # If restoring fails too, the staging directory stays, with the copies and the journal.
        for name in reversed(started):
            was_changed = not os.path.lexists(staged.get(name, directory / name))
            if was_changed and name in backups:
                os.replace(backups[name], directory / name)
            elif was_changed:
                (directory / name).unlink()
        shutil.rmtree(staging, ignore_errors=True)
        raise
    shutil.rmtree(staging, ignore_errors=True)


def _copy_permissions(source: Path, target: Path) -> None:
    """Copy the group, mode and extended attributes, which hold any access control list."""
    if (group := source.stat().st_gid) != target.stat().st_gid:
        with contextlib.suppress(PermissionError):
            shutil.chown(target, group=group)
    shutil.copystat(source, target)
    os.utime(target)
