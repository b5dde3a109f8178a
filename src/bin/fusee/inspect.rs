//! `fusee status` and `fusee config`.

use std::collections::BTreeMap;

use fusee::{Client, Counts, Settings, Status, TenantInfo};
use serde::Serialize;

use crate::output::{Output, listing, row, table, time};
use crate::tenants;

const TENANTS_SHOWN: u32 = 10;

#[derive(Serialize)]
struct Overview {
    #[serde(flatten)]
    status: Status,
    tenants: Vec<TenantInfo>,
}

pub fn status(settings: &Settings, output: Output) -> anyhow::Result<()> {
    let client = Client::connect(settings)?;
    let overview = Overview { status: client.status()?, tenants: client.tenants().list(TENANTS_SHOWN)? };
    let Overview { status, tenants } = &overview;
    output.show(&overview, || {
        let mut sections = vec![queues(status)];
        sections.extend((!tenants.is_empty()).then(|| tenants::table(tenants)));
        sections.push(instances(status));
        if !status.unhandled.is_empty() {
            let types = status.unhandled.iter().map(|(job_type, jobs)| row![job_type, jobs]);
            sections.push(listing(row!["TYPE WITH NO RUNNING HANDLER", "READY"], types));
        }
        sections.join("\n")
    })
}

fn queues(status: &Status) -> String {
    let counts = |name: &str, jobs: &Counts| {
        [name.to_owned()].into_iter().chain(jobs.by_state().map(|(_, count)| count.to_string())).collect()
    };
    let mut rows = vec![row!["QUEUE", "READY", "RUNNING", "SCHEDULED", "WAITING", "SUSPENDED", "DEAD"]];
    rows.extend(status.queues.iter().map(|(queue, jobs)| counts(queue.as_str(), jobs)));
    if status.queues.len() != 1 {
        rows.push(counts("(all)", &status.jobs));
    }
    table(rows) + if status.jobs.estimated.is_empty() { "" } else { "A number with ~ is an estimate.\n" }
}

fn instances(status: &Status) -> String {
    if status.instances.is_empty() {
        return "No instance is running.\n".to_owned();
    }
    let rows = status.instances.iter().map(|instance| {
        let job_types: Vec<_> = instance.job_types.iter().map(|job_type| job_type.as_str()).collect();
        let started_at = time(Some(instance.started_at));
        let fusee::Load { threads, queued, .. } = instance.load;
        row![instance.name, instance.id, started_at, threads, queued, job_types.join(", ")]
    });
    listing(row!["INSTANCE", "ID", "STARTED", "THREADS", "QUEUED", "TYPES"], rows)
}

pub fn config(settings: &Settings, output: Output) -> anyhow::Result<()> {
    let in_force = settings.in_force();
    let values: BTreeMap<_, _> = in_force.iter().map(|setting| (&setting.key, &setting.value)).collect();
    let rows = in_force.iter().map(|setting| row![setting.key, setting.value, setting.origin]);
    output.show(&values, || listing(row!["KEY", "VALUE", "FROM"], rows))
}
