"""A folder for what is costly to make and the same each time. It lasts as long as this process."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path


@cache
def folder():
    made = Path(tempfile.mkdtemp(prefix="kept-"))
    atexit.register(shutil.rmtree, made, ignore_errors=True)
    return made
