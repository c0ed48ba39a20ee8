//! `tenure run`: a command that runs only while its locks or permits are held.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use tenure::model::{Acquire, Key, Locks, Mode, Name, Target, Token, limits};
use tenure::{Error, ErrorKind, Guard, Result};

use super::claim::Options;
use super::context::Context;
use super::failure::Outcome;
use super::inherited::{Inherited, waits_for_itself};
use super::output::note;
use super::process::{Deadline, Job, Report, Signals};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    claim: Options,
    /// What becomes of the command if the claim is lost
    #[arg(long, value_enum, default_value_t = OnLost::Kill, help_heading = None)]
    on_lost: OnLost,
    /// The command, run with TENURE_FENCING_TOKEN set
    #[arg(last = true, required = true, value_name = "CMD", help_heading = None)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OnLost {
    /// End it, and its descendants, before the keys can pass on
    Kill,
    /// Let it finish, although another may hold the keys meanwhile
    Finish,
}

/// What the command runs under.
struct Holding {
    /// None if enclosing `run`s hold every key.
    guard: Option<Guard>,
    tokens: BTreeMap<Key, Token>,
    inherited: Inherited,
}

pub async fn run(args: Args, context: &mut Context) -> Outcome {
    let mut request = args.claim.request(context)?;
    request.label = request.label.or_else(|| program_name(&args.command[0]));
    let mut signals = Signals::catch()?;
    let holding = args.claim.obtain(&mut signals, hold(&args.claim, request, context)).await?;

    let variables = variables(&args.claim.keys, &holding, context);
    let Some(guard) = holding.guard else {
        let job = Job::start(&args.command, &variables, None, args.on_lost == OnLost::Finish)?;
        return job.attend(&mut signals).await;
    };
    let ttl = context.config.ttl.unwrap_or(limits::TTL_DEFAULT);
    let span = args.claim.lease.map_or(ttl, |lease| lease.min(ttl));
    let report = supervise(&args, &variables, &guard, span, &mut signals).await?;
    let unprotected = args.on_lost == OnLost::Finish && !guard.is_held();
    // Only now: a revoked key passes on as soon as its guard is given up.
    let (loss, trouble) = match guard.release().await {
        Err(error) if error.kind() == ErrorKind::NotHeld => (Some(error), None),
        other => (None, other.err()),
    };
    let fate = match report.code() {
        Some(code) if unprotected => format!("the command went on unprotected, and exited {code}"),
        Some(code) => {
            if let Some(error) = trouble {
                note(format_args!("the keys stay taken until the session expires: {error}"));
            }
            return Ok(code);
        }
        None => "the command was stopped".into(),
    };
    Err(loss.unwrap_or_else(|| ran_out(&args.claim)).context(fate).into())
}

/// Claims what the enclosing `run`s do not hold already.
async fn hold(options: &Options, mut request: Acquire, context: &Context) -> Result<Holding> {
    let client = context.writer().await?;
    let mut inherited = Inherited::from_environment();
    let mut tokens = BTreeMap::new();
    let mut lacking = Vec::new();
    if let Target::Locks(locks) = &request.target {
        for lock in locks.iter() {
            match inherited.holding(client, lock).await? {
                Some((Mode::Shared, _)) if lock.mode == Mode::Exclusive => {
                    return Err(waits_for_itself(lock, Mode::Shared));
                }
                Some((_, token)) => _ = tokens.insert(lock.key.clone(), token),
                None => lacking.push(lock.clone()),
            }
        }
        if lacking.is_empty() {
            return Ok(Holding { guard: None, tokens, inherited });
        }
        request.target = Target::Locks(Locks::new(lacking.clone())?);
    }
    let guard = options.claim(client, request).await?;
    for lock in &lacking {
        inherited.add(lock, guard.token());
    }
    for key in &options.keys {
        tokens.entry(key.clone()).or_insert(guard.token());
    }
    Ok(Holding { guard: Some(guard), tokens, inherited })
}

fn variables(keys: &[Key], holding: &Holding, context: &Context) -> Vec<(&'static str, String)> {
    let tokens: Vec<_> = keys.iter().map(|key| holding.tokens[key].to_string()).collect();
    let mut variables = vec![
        ("TENURE_FENCING_TOKEN", tokens[0].clone()),
        ("TENURE_FENCING_TOKENS", tokens.join(" ")),
        // So that `tenure check` and `tenure run` in the command mean the same keys.
        ("TENURE_URL", context.config.url().into()),
        ("TENURE_PREFIX", context.config.prefix().into()),
        holding.inherited.variable(),
    ];
    variables.extend(context.config.credential_variables());
    variables
}

/// Runs the command, and keeps its keeper told of the deadline, of loss and of signals.
async fn supervise(
    args: &Args,
    variables: &[(&str, String)],
    guard: &Guard,
    span: Duration,
    signals: &mut Signals,
) -> Outcome<Report> {
    let kills = args.on_lost == OnLost::Kill;
    let keepers = |deadline| kills.then(|| Deadline::before(deadline, span));
    let mut deadline = guard.deadline();
    let mut is_lost = false;
    let mut job = Job::start(&args.command, variables, keepers(deadline), !kills)?;
    loop {
        tokio::select! {
            biased;
            report = job.ended() => return report,
            loss = guard.lost(), if !is_lost => {
                is_lost = true;
                if kills {
                    job.stop();
                } else {
                    note(format_args!("{loss}; letting the command finish"));
                }
            }
            later = guard.deadline_after(deadline) => {
                deadline = later;
                job.set_deadline(keepers(deadline));
            }
            signal = signals.next() => job.forward(signal),
        }
    }
}

/// The keeper acts ahead of the deadline, so the guard may not be lost yet.
fn ran_out(options: &Options) -> Error {
    let keys: Vec<_> = options.keys.iter().map(|key| format!("{key:?}")).collect();
    let why = match options.lease {
        Some(_) => "its lease was running out, or its session was not renewed in time",
        None => "its session was not renewed in time",
    };
    Error::new(ErrorKind::Lost, format!("lost {}: {why}", keys.join(", ")))
}

/// The default label. Arguments are left out: they may hold secrets.
fn program_name(program: &OsString) -> Option<Name> {
    Name::new("label", Path::new(program).file_name()?.to_string_lossy()).ok()
}
