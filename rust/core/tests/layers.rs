//! Holds the crate's imports to one direction, which the compiler does not do within a crate.

use std::fs;
use std::path::{Path, PathBuf};

/// Each top-level module, and the other modules that it may use.
const LAYERS: [(&str, &[&str]); 5] = [
    ("simd", &[]),
    ("array", &["simd"]),
    ("runtime", &["simd", "array"]),
    ("ops", &["simd", "array", "runtime"]),
    ("atlas", &["simd", "array", "runtime"]),
];

fn files(path: PathBuf) -> Vec<PathBuf> {
    if !path.is_dir() {
        return vec![path];
    }
    fs::read_dir(path).unwrap().flat_map(|entry| files(entry.unwrap().path())).collect()
}

#[test]
fn modules_use_only_the_layers_below_them() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for (layer, allowed) in LAYERS {
        for file in files(source.join(layer)) {
            if file.extension().is_none_or(|extension| extension != "rs") {
                continue;
            }
            for path in fs::read_to_string(&file).unwrap().split("crate::").skip(1) {
                let used = path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
                let is_allowed = used == layer || allowed.contains(&used);
                assert!(is_allowed, "{} may not use crate::{used}", file.display());
            }
        }
    }
}
