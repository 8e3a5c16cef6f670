"""Running a program to its end."""

import shlex
import subprocess


def run(*command, **options):
    """Return a program's standard output, stripped; if it fails, raise with what it said."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    if done.returncode:
        said = f"{done.stdout[-2000:]}{done.stderr[-2000:]}"
        raise RuntimeError(f"{shlex.join(words)} exited with {done.returncode}:\n{said}")
    return done.stdout.strip()
