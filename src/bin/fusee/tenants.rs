//! `fusee tenants`.

use clap::Subcommand;
use fusee::{Client, Rate, Settings, TenantInfo, TenantLimits};

use crate::BadInput;
use crate::output::{Output, listing, row};

const USUAL_LIMIT: u32 = 100;

#[derive(Subcommand)]
pub enum Command {
    /// List the tenants with the most ready jobs, and those that have settings (the default)
    List {
        /// The most of each to list
        #[arg(long, default_value_t = USUAL_LIMIT)]
        limit: u32,
    },
    /// Show one tenant
    Show { name: String },
    /// Give a tenant this many jobs in its turn, for each that another gets
    Weight { name: String, weight: u32 },
    /// Give a tenant other limits than a port gives each. A limit that is left out is the port's
    Limit {
        name: String,
        /// The port [default: the only one]
        #[arg(long)]
        port: Option<String>,
        /// The most jobs in flight
        #[arg(long, value_name = "N")]
        max_sessions: Option<u32>,
        /// The most jobs admitted over time, such as 100/s
        #[arg(long, value_name = "RATE")]
        rate_limit: Option<Rate>,
    },
    /// Have none of a tenant's jobs start
    Stop { name: String },
    /// Let a tenant's jobs start again
    Start { name: String },
    /// Take back a tenant's weight, limits and stop
    Reset { name: String },
}

pub fn tenants(settings: &Settings, command: Option<Command>, output: Output) -> anyhow::Result<()> {
    let client = Client::connect(settings)?;
    let (tenants, show) = (client.tenants(), |all: &[TenantInfo]| output.show(&all, || table(all)));
    let changed = match command.unwrap_or(Command::List { limit: USUAL_LIMIT }) {
        Command::List { limit } => return show(&tenants.list(limit)?),
        Command::Show { name } => Ok(name),
        Command::Weight { name, weight } => tenants.set_weight(&name, weight).map(|()| name),
        Command::Limit { name, port, max_sessions, rate_limit } => {
            let mut limits = TenantLimits::default();
            (limits.max_sessions, limits.rate_limit) = (max_sessions, rate_limit);
            tenants.set_limits(&name, &port.map_or_else(|| only_port(&client), Ok)?, limits).map(|()| name)
        }
        Command::Stop { name } => tenants.stop(&name).map(|()| name),
        Command::Start { name } => tenants.start(&name).map(|()| name),
        Command::Reset { name } => tenants.reset(&name).map(|()| name),
    }?;
    show(&[tenants.get(&changed)?])
}

fn only_port(client: &Client) -> anyhow::Result<String> {
    let cause = match &client.ports().list()?[..] {
        [only] => return Ok(only.name.to_string()),
        [] => "limits need a port for the queue; declare one with fusee.listenerPort.NAME.destination",
        _ => "there are several ports; name one with --port",
    };
    Err(BadInput(cause.to_owned()).into())
}

pub fn table(tenants: &[TenantInfo]) -> String {
    let rows = tenants.iter().map(|TenantInfo { name, jobs, settings, .. }| {
        let limits = settings.limits.iter().flat_map(|(queue, limits)| {
            let sessions = limits.max_sessions.map(|most| format!("{most} at once in {queue}"));
            sessions.into_iter().chain(limits.rate_limit.map(|rate| format!("{rate} in {queue}")))
        });
        let notes =
            Vec::from_iter(settings.is_stopped.then(|| "stopped".to_owned()).into_iter().chain(limits));
        let counts = jobs.by_state().map(|(_, count)| count.to_string());
        [name.to_string()].into_iter().chain(counts).chain(row![settings.weight, notes.join(", ")]).collect()
    });
    let header =
        row!["TENANT", "READY", "RUNNING", "SCHEDULED", "WAITING", "SUSPENDED", "DEAD", "WEIGHT", "LIMITS"];
    listing(header, rows)
}
