"""Two ways to make the store's writes fail for want of room."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path


class SmallDisk:
    description = "a tmpfs that is filled"

    def __init__(self, folder):
        self._filler = folder / "filler"

    def fill(self, writers):
        with self._filler.open("ab", buffering=0) as file, suppress(OSError):
            if free := shutil.disk_usage(self._filler).free:
                os.posix_fallocate(file.fileno(), file.tell(), free)

    def free(self, writers):
        self._filler.unlink()


class SizeLimit:
    description = "a limit on the size of files"

    def fill(self, writers):
        self._limit(writers, "0")

    def free(self, writers):
        self._limit(writers, "unlimited")

    def _limit(self, pids, size):
        for pid in pids:
            with suppress(FileNotFoundError):  # it has ended
                owner = Path(f"/proc/{pid}").stat()
                # In a container, even root may change only the limits of its own user.
                user = {"user": owner.st_uid, "group": owner.st_gid} if os.geteuid() == 0 else {}
                command = ["prlimit", f"--pid={pid}", f"--fsize={size}:"]
                subprocess.run(command, capture_output=True, **user)


@contextmanager
def disk_at(folder, may_mount):
    mount = ["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", folder]
    if not may_mount or subprocess.run(mount, capture_output=True).returncode:
        yield SizeLimit()
        return
    try:
        yield SmallDisk(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
