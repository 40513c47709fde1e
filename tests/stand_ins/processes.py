"""Starts Pythons, and writes the files that they run."""

import subprocess
import sys
import textwrap


def python(*words, **options):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def run(*words, **options):
    done = python("-m", "vortex_rs", "run", *words, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
