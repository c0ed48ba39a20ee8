//! Standard output and standard error: text for people, JSON for scripts, and progress bars.

use std::fmt::Display;
use std::io::{self, Write};

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};
pub use tenure::model::json::millis;

use super::failure::{Failure, Outcome};
use super::view;

/// Prints results in the form that was asked for.
#[derive(Clone, Copy)]
pub struct Output {
    /// Whether that is JSON.
    pub json: bool,
}

impl Output {
    /// Prints one result, as a line of JSON or as text. Empty text prints nothing.
    pub fn result(self, json: Value, text: impl Display) -> Outcome<()> {
        let line = if self.json { json.to_string() } else { text.to_string() };
        if line.is_empty() { Ok(()) } else { print(format!("{line}\n")) }
    }

    /// Reports a failure on standard error and, as JSON, on standard output.
    pub fn failure(self, failure: &Failure) {
        let error = match failure {
            Failure::Signal(_) => return,
            Failure::Tenure(error) | Failure::WithCode(error, _) => view::error_json(error),
            Failure::System(message) => {
                json!({ "kind": "system", "message": message, "retryable": false })
            }
        };
        note(error["message"].as_str().unwrap_or_default());
        // The exit code still tells, if this cannot be written.
        let _ = self.result(json!({ "error": error }), "");
    }
}

/// Writes to standard output. Unlike `print!`, it does not panic when the reader has gone.
pub fn print(bytes: impl AsRef<[u8]>) -> Outcome<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()).map_err(|error| {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Failure::Signal(libc::SIGPIPE),
            _ => Failure::cannot("write the output")(error),
        }
    })
}

/// Tells the person something on standard error, if it is still open.
pub fn note(message: impl Display) {
    let _ = io::stderr().write_all(format!("tenure: {message}\n").as_bytes());
}

/// Aligned columns without rules, so that `grep` and `awk` work on them. Columns that are empty in
/// every row are left out; any other empty cell is a dash.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let used: Vec<_> = (0..N).filter(|&i| rows.iter().any(|row| !row[i].is_empty())).collect();
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(used.iter().map(|&i| header[i]));
    for row in &rows {
        table.add_row(used.iter().map(|&i| if row[i].is_empty() { "-" } else { &row[i] }));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    if rows.is_empty() { String::new() } else { table.trim_fmt() }
}

/// A table's cell for something that may be absent.
pub fn cell(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// A bar of `length` steps, or a spinner if that is not known. Only a terminal shows it.
pub fn progress(doing: &'static str, length: Option<u64>) -> ProgressBar {
    let (bar, template) = match length {
        Some(length) => (ProgressBar::new(length), "{prefix} {wide_bar} {percent:>3}% {msg}"),
        None => (ProgressBar::no_length(), "{spinner} {prefix} {human_pos}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bar.with_style(style).with_prefix(doing).with_finish(ProgressFinish::AndClear)
}
