//! Timing a call, and the table of all the times.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
use tenure::ErrorKind;

/// A call is repeated for this long, and at least three times.
const SPELL: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Sheet {
    providers: Vec<String>,
    /// Each row's name, and its cells by provider. The last may be missing.
    rows: Vec<(String, Vec<String>)>,
}

pub fn brief(time: Duration) -> String {
    if time < Duration::from_millis(1) { format!("{time:.0?}") } else { format!("{time:.1?}") }
}

pub fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

impl Sheet {
    pub fn begin(&mut self, provider: String) {
        self.providers.push(provider);
    }

    /// Enters an outcome for the current provider. What it does not support stays blank.
    pub fn enter(&mut self, row: &str, outcome: Result<String>) {
        let cell = match outcome {
            Ok(cell) => cell,
            Err(error) => match error.downcast_ref().map(tenure::Error::kind) {
                Some(ErrorKind::Unsupported) => return,
                _ => format!("**failed: {error}**"),
            },
        };
        eprintln!("{}: {row}: {cell}", self.providers.last().expect("one has begun"));
        let place = self.rows.iter().position(|(name, _)| name == row).unwrap_or_else(|| {
            self.rows.push((row.into(), Vec::new()));
            self.rows.len() - 1
        });
        let cells = &mut self.rows[place].1;
        cells.resize(self.providers.len() - 1, String::new());
        cells.push(cell);
    }

    /// Enters the median time of `call`.
    pub async fn time<T>(&mut self, row: &str, mut call: impl AsyncFnMut() -> Result<T>) {
        let (began, mut times) = (Instant::now(), Vec::new());
        let outcome = async {
            while times.len() < 3 || began.elapsed() < SPELL {
                let start = Instant::now();
                call().await?;
                times.push(start.elapsed());
            }
            Ok(brief(median(times)))
        };
        self.enter(row, outcome.await);
    }
}

impl fmt::Display for Sheet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| | {} |", self.providers.join(" | "))?;
        write!(f, "|---|{}", "---|".repeat(self.providers.len()))?;
        for (name, cells) in &self.rows {
            let blanks = " |".repeat(self.providers.len() - cells.len());
            write!(f, "\n| {name} | {} |{blanks}", cells.join(" | "))?;
        }
        Ok(())
    }
}
