//! `fusee ports`, `fusee publish`, `fusee subscriptions` and `fusee tune`.

use anyhow::Context;
use clap::{Args, Subcommand, value_parser};
use fusee::{Advice, Client, NewJob, PortInfo, Settings, TenantName};
use serde_json::json;

use crate::output::{Output, listing, printable, row, table};

#[derive(Subcommand)]
pub enum PortsCommand {
    /// List the ports with their state and statistics (the default)
    List,
    /// Show one port
    Show { name: String },
    /// Stop a port from admitting jobs
    Stop { name: String },
    /// Let a port admit jobs again
    Start { name: String },
    /// Set a port's statistics to zero
    Reset { name: String },
    /// Remove a port, which leaves its queue unthrottled
    Remove { name: String },
}

#[derive(Subcommand)]
pub enum SubscriptionsCommand {
    /// List the subscriptions (the default)
    List,
    /// Remove a subscription. The jobs that it has already enqueued stay
    Remove { name: String },
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Message {
    topic: String,
    /// The payload
    #[arg(value_name = "JSON", default_value = "{}")]
    payload: String,
    /// The tenant that the jobs are for
    #[arg(long, value_name = "KEY")]
    tenant: Option<TenantName>,
}

#[derive(Args)]
pub struct Cluster {
    /// The most instances that will run
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    instances: u32,
    /// The threads in each instance [default: asyncJobExecutor.maxPoolSize]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    threads: Option<u32>,
    /// The number of listener ports [default: as many as the settings declare]
    #[arg(long)]
    listeners: Option<u32>,
}

pub fn ports(settings: &Settings, command: Option<PortsCommand>, output: Output) -> anyhow::Result<()> {
    let client = Client::connect(settings)?;
    let ports = client.ports();
    let changed = match command.unwrap_or(PortsCommand::List) {
        PortsCommand::List => return show_ports(&ports.list()?, output),
        PortsCommand::Remove { name } => {
            ports.remove(&name)?;
            return output.show(&json!({ "removed": name }), String::new);
        }
        PortsCommand::Show { name } => Ok(name),
        PortsCommand::Stop { name } => ports.stop(&name).map(|()| name),
        PortsCommand::Start { name } => ports.start(&name).map(|()| name),
        PortsCommand::Reset { name } => ports.reset(&name).map(|()| name),
    }?;
    show_ports(&[ports.get(&changed)?.with_context(|| format!("there is no port named {changed}"))?], output)
}

fn show_ports(ports: &[PortInfo], output: Output) -> anyhow::Result<()> {
    let rows = ports.iter().map(|port| {
        let most = port.limits.max_sessions.map_or("-".to_owned(), |most| most.to_string());
        row![
            port.name,
            port.destination,
            port.state,
            port.in_flight,
            most,
            port.total,
            port.errors,
            port.times_blocked
        ]
    });
    let header = row!["PORT", "QUEUE", "STATE", "IN FLIGHT", "MOST", "TOTAL", "ERRORS", "TIMES BLOCKED"];
    output.show(&ports, || listing(header, rows))
}

pub fn publish(
    settings: &Settings,
    Message { topic, payload, tenant }: Message,
    output: Output,
) -> anyhow::Result<()> {
    // The type "message" is a placeholder. Each subscription replaces it with its own job type.
    let message = tenant.iter().fold(NewJob::from_json("message", payload), NewJob::tenant);
    let ids = Client::connect(settings)?.topics().publish(&topic, message)?;
    output.show(&json!({ "ids": ids }), || ids.iter().map(|id| format!("{id}\n")).collect())
}

pub fn subscriptions(
    settings: &Settings,
    command: Option<SubscriptionsCommand>,
    output: Output,
) -> anyhow::Result<()> {
    let client = Client::connect(settings)?;
    if let Some(SubscriptionsCommand::Remove { name }) = command {
        client.topics().unsubscribe(&name)?;
        return output.show(&json!({ "removed": name }), String::new);
    }
    let all = client.topics().subscriptions()?;
    let rows = all.iter().map(|one| row![one.name, one.topic, one.queue, one.job_type]);
    output.show(&all, || listing(row!["SUBSCRIPTION", "TOPIC", "QUEUE", "TYPE"], rows))
}

pub fn tune(settings: &Settings, cluster: &Cluster, output: Output) -> anyhow::Result<()> {
    let advice = Advice::new(settings, cluster.instances, cluster.threads, cluster.listeners);
    output.show(&advice, || {
        let sizes = table([
            row!["max sessions", advice.max_sessions, "for a port: 2 x instances x threads"],
            row!["connection pool", advice.connection_pool, "for each instance: threads + listeners"],
            row!["session pool", advice.session_pool, "for each instance: threads"],
        ]);
        advice.findings.iter().fold(sizes, |text, finding| format!("{text}\n- {}\n", printable(finding)))
    })
}
