//! Makes each Rust example of the manual the body of a function, for `src/lib.rs` to include.
//!
//! Rustdoc would need hidden lines of set-up in every example, and a page shows those to its readers.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

/// Its example is about the tests' own harness.
const SKIPPED: &str = "testing.md";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../README.md\ncargo::rerun-if-changed=../docs");
    let mut pages = vec![PathBuf::from("../README.md")];
    for entry in fs::read_dir("../docs")? {
        pages.push(entry?.path());
    }
    pages.retain(|page| page.extension().is_some_and(|it| it == "md") && !page.ends_with(SKIPPED));
    pages.sort();

    let (variables, mut code) = (include_str!("src/variables.rs"), String::new());
    for page in pages {
        let name = page.file_stem().unwrap_or_default().to_string_lossy().replace('-', "_");
        for (rest, number) in fs::read_to_string(&page)?.split("```rust\n").skip(1).zip(1..) {
            let example = rest.split("```").next().unwrap_or(rest).replace('…', "todo!()");
            let function = format!("async fn {}_{number}() -> Outcome", name.to_lowercase());
            writeln!(code, "{function} {{\n{variables}{{\n{example};\n}}\nOk(())\n}}")?;
        }
    }
    if code.is_empty() {
        return Err("no page has a Rust example".into());
    }
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("examples.rs"), code)?)
}
