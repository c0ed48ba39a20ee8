//! Each module imports `model` and only the modules that `docs/architecture.md` allows it.

use std::fs;
use std::path::{Path, PathBuf};

/// A module, and what it may import besides `model` and itself.
const LAYERS: &[(&str, &[&str])] = &[
    ("model", &[]),
    ("clock", &[]),
    ("state", &[]),
    ("storage", &[]),
    ("wire", &[]),
    ("service", &["state", "clock", "wire"]),
    ("raft", &["service", "state", "storage", "wire", "clock"]),
    ("provider", &["service", "state", "wire", "clock"]),
    ("client", &["provider", "clock"]),
    ("blocking", &["client", "provider", "clock"]),
    ("testing", &["blocking", "client", "provider", "clock"]),
    ("guarded", &["testing", "blocking", "client"]),
    ("sql", &["client"]),
    ("server", &["service", "wire", "client"]),
];

/// These assemble the layers, or stand on the public API.
const ABOVE: &[&str] = &["lib", "main", "node", "config", "cli"];

/// The Rust files under `path`, but for tests.
fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        _ if path.file_stem().is_some_and(|name| name == "tests") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|extension| extension == "rs") => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

/// A file's text, less its comments and its tests.
fn code_of(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

fn is_between_words(c: char) -> bool {
    !c.is_alphanumeric() && c != '_'
}

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

#[test]
fn modules_import_only_the_layers_below_them() {
    let mut faults = Vec::new();
    for entry in fs::read_dir(src()).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if ABOVE.contains(&module) {
            continue;
        }
        let (_, allowed) = LAYERS
            .iter()
            .find(|(name, _)| *name == module)
            .unwrap_or_else(|| panic!("{module} has no layer"));
        for file in sources(&path) {
            for path in code_of(&file).split("crate::").skip(1) {
                // An import through the crate's root would hide its layer, so that is a fault too.
                let import = path.split(is_between_words).next().unwrap();
                if import != module && import != "model" && !allowed.contains(&import) {
                    faults.push(format!(
                        "{} imports crate::{}",
                        file.display(),
                        path.lines().next().unwrap()
                    ));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn the_state_machine_reads_no_clock_and_does_no_io() {
    let impurities =
        ["tokio", "tonic", "openraft", "sled", "Instant", "SystemTime", "fs", "random"];
    for file in sources(&src().join("state")) {
        let code = code_of(&file);
        let impurity = code.split(is_between_words).find(|word| impurities.contains(word));
        assert_eq!(impurity, None, "{}", file.display());
    }
}
