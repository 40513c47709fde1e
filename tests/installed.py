"""Runs both jobs from an installed package, in an environment that has no torch."""

import importlib.util
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

import vortex_rs as vx

package = Path(vx.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists() and (package / "_native.pyi").exists()
assert importlib.util.find_spec("torch") is None

u, B = np.ones((1, 70, 37), np.float32), np.ones((1, 70, 4), np.float32)
y, _ = vx.selective_scan(u, u, np.full((37, 4), -np.log(2)), B, B)
np.testing.assert_allclose(y[0].T, u[0].T * 8 * (1 - 0.5 ** np.arange(1, 71)), rtol=1e-5)

x = np.random.default_rng(0).standard_normal((64, 128, 37), np.float32)
x += np.sqrt(2) * np.cos(np.arange(128))[:, None]
with tempfile.TemporaryDirectory() as folder:
    np.save(Path(folder, "x.npy"), x)
    command = Path(sysconfig.get_path("scripts"), "vortex-rs")
    for words in ("fit x.npy --out atlas", "apply atlas x.npy --out clean", "info"):
        subprocess.run([command, *words.split()], cwd=folder, check=True, capture_output=True)
    assert abs(vx.Atlas.load(Path(folder, "atlas")).variance_absorbed - 0.5) < 0.01
    assert vx.fit_atlas(np.load(Path(folder, "clean", "x.npy"))).variance_absorbed < 1e-6
    Path(folder, "find.py").write_text(
        "import importlib.util as u; print(u.find_spec('mamba_ssm'))"
    )
    assert b"stubs" in subprocess.check_output([command, "run", "find.py"], cwd=folder)
print(f"both jobs run from {package}")
