//! The results: saved as JSON, printed as Markdown.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::figure::{Figure, Series, number};
use crate::rows::Row;

/// One row's latest run. Only figures of one run can be compared, so it is replaced as a whole.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub method: String,
    pub machine: String,
    pub sync_us: u64,
    pub versions: BTreeSet<String>,
    pub figures: Vec<Figure>,
    /// Why it has no figures.
    pub failure: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Results(BTreeMap<Row, Outcome>);

/// Where the results are saved: in Cargo's target directory, wherever that is.
pub fn path() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("compare.json")
}

impl Results {
    pub fn load() -> Result<Self> {
        let loaded = match fs::read(path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            read => read.and_then(|json| Ok(serde_json::from_slice(&json)?)),
        };
        loaded.with_context(|| format!("cannot read {}; delete it", path().display()))
    }

    pub fn save(&self) -> Result<()> {
        fs::write(path(), serde_json::to_vec_pretty(self)?)
            .with_context(|| format!("cannot write {}", path().display()))
    }

    pub fn insert(&mut self, row: Row, outcome: Outcome) {
        self.0.insert(row, outcome);
    }

    /// Whether a row broke down, or a call failed. A missed target is a result, not a failure.
    pub fn has_failure(&self) -> bool {
        self.0.values().any(|outcome| {
            outcome.failure.is_some() || outcome.figures.iter().any(|it| !it.errors.is_empty())
        })
    }

    /// Every figure that has samples, with its method.
    pub fn figures(&self) -> impl Iterator<Item = (&Figure, &str)> {
        let with_method = self.0.values().flat_map(|outcome| {
            outcome.figures.iter().map(|figure| (figure, outcome.method.as_str()))
        });
        with_method.filter(|(figure, _)| !figure.series.is_empty())
    }
}

fn summary(series: &Series) -> String {
    let median = format!("{} {}", series.name, number(series.median()));
    match series.spread() {
        (least, most) if least < most => format!("{median} ({}–{})", number(least), number(most)),
        _ => median,
    }
}

fn write_lines(f: &mut fmt::Formatter<'_>, figure: &Figure) -> fmt::Result {
    let medians: Vec<_> = figure.series.iter().map(summary).collect();
    let mut lead = format!("{}, {} | {}", figure.title, figure.unit.symbol(), medians.join("; "));
    for verdict in &figure.verdicts {
        let result = match verdict.measured {
            None => "not judged",
            Some(_) if !verdict.met => "**missed**",
            Some(_) if figure.errors.is_empty() => "met",
            Some(_) => "met, **with errors**",
        };
        let measured = verdict.measured.map_or("–".into(), number);
        writeln!(f, "| {lead} | {} | {measured} | {result} |", verdict.target)?;
        lead = "|".into();
    }
    Ok(())
}

impl fmt::Display for Results {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| work | median (least–most) | target | measured | result |")?;
        writeln!(f, "|---|---|---|---:|---|")?;
        self.figures().try_for_each(|(figure, _)| write_lines(f, figure))?;
        writeln!(f)?;
        for (row, outcome) in &self.0 {
            if let Some(failure) = &outcome.failure {
                writeln!(f, "- **{row} failed**: {failure}")?;
            }
            for Figure { name, errors, notes, .. } in &outcome.figures {
                errors
                    .iter()
                    .try_for_each(|error| writeln!(f, "- **{name} had errors**: {error}"))?;
                notes.iter().try_for_each(|note| writeln!(f, "- {name}: {note}"))?;
            }
        }
        let outcomes = || self.0.values();
        let facts: [(_, BTreeSet<_>); 3] = [
            ("Method", outcomes().map(|outcome| &outcome.method).collect()),
            ("Machine", outcomes().map(|outcome| &outcome.machine).collect()),
            ("Servers", outcomes().flat_map(|outcome| &outcome.versions).collect()),
        ];
        for (label, values) in facts {
            let values: Vec<_> = values.into_iter().map(String::as_str).collect();
            writeln!(f, "- {label}: {}", values.join("; "))?;
        }
        let syncs: BTreeSet<_> = outcomes().map(|outcome| outcome.sync_us).collect();
        let syncs: Vec<_> = syncs.iter().map(u64::to_string).collect();
        write!(f, "- Disk: a 4 KiB append and fdatasync took {} µs", syncs.join(", "))
    }
}
