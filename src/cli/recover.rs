//! `tenure restore` and `tenure recover`: a new cluster of one, from a backup or from a survivor.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;
use tenure::model::Token;
use tenure::{Error, Recovered, Recovery, Result};

use super::context::Context;
use super::failure::Outcome;
use super::output::{millis, progress};
use super::parse;

const SPIN: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// What `tenure backup` wrote
    file: PathBuf,
    /// The id of the node that will serve it [env: TENURE_ID] [default: 1]
    #[arg(long, value_name = "N")]
    id: Option<u64>,
    #[command(flatten)]
    common: Args,
}

#[derive(clap::Args)]
pub struct Args {
    /// The data directory [env: TENURE_DIR]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Grant nothing for this long [default: until any forgotten guard has expired]
    #[arg(long, value_name = "T", value_parser = parse::duration)]
    pause: Option<Duration>,
    /// Grant at once, although a forgotten guard may still hold
    #[arg(long, conflicts_with = "pause")]
    no_wait: bool,
    /// Keep new tokens above this one
    #[arg(long, value_name = "TOKEN")]
    token_floor: Option<Token>,
}

impl Args {
    fn recovery(self, context: &Context) -> Result<Recovery> {
        let dir = self.dir.or(context.config.dir.clone());
        let dir = dir.ok_or_else(|| Error::invalid("name the data directory with --dir"))?;
        let mut recovery = Recovery::new(dir);
        recovery.pause = if self.no_wait { Some(Duration::ZERO) } else { self.pause };
        recovery.token_floor = self.token_floor.unwrap_or(0);
        Ok(recovery)
    }
}

pub fn restore(RestoreArgs { file, id, common }: RestoreArgs, context: &Context) -> Outcome {
    let recovery = common.recovery(context)?;
    let backup = File::open(&file)
        .map_err(|error| Error::invalid(format!("cannot read {file:?}: {error}")))?;
    let bar = progress("restoring; bytes read:", None);
    bar.enable_steady_tick(SPIN);
    let restored = recovery.restore(id.or(context.config.id).unwrap_or(1), bar.wrap_read(backup));
    bar.finish_and_clear();
    report(&recovery, restored?, context)
}

pub fn recover(args: Args, context: &Context) -> Outcome {
    let recovery = args.recovery(context)?;
    let bar = indicatif::ProgressBar::new_spinner().with_message("recovering");
    bar.enable_steady_tick(SPIN);
    let recovered = recovery.recover();
    bar.finish_and_clear();
    report(&recovery, recovered?, context)
}

fn report(recovery: &Recovery, recovered: Recovered, context: &Context) -> Outcome {
    let Recovered { node, cluster, source, pause, claims, .. } = recovered;
    let dir = &recovery.dir;
    let opening = match pause {
        Duration::ZERO => "It will grant at once.".into(),
        _ => format!(
            "It will grant nothing for its first {}, while forgotten guards expire.\n\
             If longer leases have been taken since, run `tenure recover` on it with --pause.",
            humantime::format_duration(pause)
        ),
    };
    let text = format!(
        "{dir:?} is now node {node}, alone in the new cluster {cluster}.\n\
         It has the state of {source}. Claims that still hold: {claims}.\n\
         {opening}\n\
         Make sure that no node of the old cluster runs. Then start this node with its usual\n\
         settings and --join, and the others likewise on empty directories, and take those in\n\
         with `tenure member add`."
    );
    let json = json!({ "node": node, "cluster": cluster, "source": source, "pause_ms": millis(pause), "claims": claims });
    context.output.result(json, text)?;
    Ok(0)
}
