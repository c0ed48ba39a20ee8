//! `tenure semaphore`: an operator's limits, and a semaphore's use.

use serde_json::json;
use tenure::client::Inspect;
use tenure::model::{self, Key, Name, SemaphoreInfo, SemaphoreLimits, SetBy, Usage};
use tenure::{Error, Result};

use super::context::Context;
use super::failure::Outcome;
use super::output::{cell, table};
use super::parse::{self, Stale};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set limits that override what callers state, in place of any earlier ones
    Set {
        /// The semaphore
        key: Key,
        /// The most permits in use at once; 0 admits nobody
        #[arg(long, value_name = "N")]
        capacity: u32,
        /// The most permits of one tenant or, without a name, of each other tenant; repeatable
        #[arg(long = "quota", value_name = "[TENANT=]N", value_parser = quota)]
        quotas: Vec<Quota>,
    },
    /// Remove the limits, so that callers' figures apply again
    Unset {
        /// The semaphore
        key: Key,
    },
    /// Show the capacity, use and queue, overall and by tenant
    Get {
        /// The semaphore
        key: Key,
        /// Name only this tenant
        #[arg(long, value_parser = parse::name("tenant"))]
        tenant: Option<Name>,
        #[command(flatten)]
        stale: Stale,
    },
}

#[derive(Clone)]
pub struct Quota {
    tenant: Option<Name>,
    permits: u32,
}

fn quota(text: &str) -> Result<Quota> {
    let (tenant, permits) = match text.rsplit_once('=') {
        Some((tenant, permits)) => (Some(Name::new("tenant", tenant)?), permits),
        None => (None, text),
    };
    let refuse = |_| Error::invalid("write it as N or TENANT=N, where N is a whole number");
    Ok(Quota { tenant, permits: permits.trim().parse().map_err(refuse)? })
}

pub async fn run(command: Command, context: &Context) -> Outcome {
    match command {
        Command::Set { key, capacity, quotas } => {
            let limits = limits(capacity, quotas)?;
            context.writer().await?.set_semaphore(&key, limits.clone()).await?;
            context.output.result(json!({ "key": key, "limits": limits }), "")?;
        }
        Command::Unset { key } => {
            context.writer().await?.unset_semaphore(&key).await?;
            context.output.result(json!({ "key": key, "limits": null }), "")?;
        }
        Command::Get { key, tenant, stale } => {
            let mut question = context.reader().await?.semaphore_info(&key);
            if let Some(tenant) = tenant {
                question = question.tenant(tenant);
            }
            let info = stale.apply(question, Inspect::stale).await?;
            context.output.result(model::json::semaphore(&info), info_text(&info))?;
        }
    }
    Ok(0)
}

fn limits(capacity: u32, quotas: Vec<Quota>) -> Result<SemaphoreLimits> {
    let mut limits = SemaphoreLimits { capacity, ..SemaphoreLimits::default() };
    for Quota { tenant, permits } in quotas {
        let earlier = match tenant.clone() {
            Some(tenant) => limits.quotas.insert(tenant, permits),
            None => limits.default_quota.replace(permits),
        };
        if earlier.is_some() {
            let whose = tenant.map_or("the default".into(), |tenant| format!("{tenant:?}"));
            return Err(Error::invalid(format!("--quota is given twice for {whose}")));
        }
    }
    Ok(limits)
}

fn info_text(info: &SemaphoreInfo) -> String {
    let row = |tenant: &str, usage: &Usage| {
        let set_by = usage.limit.map(|(_, set_by)| match set_by {
            SetBy::Operator => "operator",
            SetBy::Callers => "callers",
        });
        [
            tenant.to_owned(),
            cell(usage.limit.map(|(limit, _)| limit)),
            cell(set_by),
            usage.used.to_string(),
            cell(usage.free()),
            usage.waiting.to_string(),
        ]
    };
    let tenants = info.tenants.iter().map(|(tenant, usage)| row(tenant, usage));
    let mut text = table(
        ["TENANT", "LIMIT", "SET BY", "USED", "FREE", "WAITING"],
        std::iter::once(row("(all)", &info.usage)).chain(tenants),
    );
    if let Some(quota) = info.limits.as_ref().and_then(|limits| limits.default_quota) {
        text += &format!("\n\nA tenant without a quota of its own may hold {quota}.");
    }
    if info.more_tenants {
        text += "\n\nThere are more tenants; ask for one with --tenant.";
    }
    text
}
