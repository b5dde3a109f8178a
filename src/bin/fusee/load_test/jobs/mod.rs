//! The jobs that the workloads enqueue, with their handlers and queues.

pub mod bank;
pub mod flows;
pub mod shape;

use fusee::{ListenerPort, NewJob};

use self::bank::{SlowTransfer, Transfer};

/// The queue in which `--blocked` stores jobs behind a stopped port.
pub const STOPPED_QUEUE: &str = "stopped";
/// The queue of the transfers that go through a port.
pub const PORT_QUEUE: &str = "throttled";
pub const PORT_SESSIONS: u32 = 8;
/// The queue whose port gives each tenant this many sessions, and this many jobs a second.
pub const TENANT_QUEUE: &str = "shared";
pub const TENANT_SESSIONS: u32 = 2;
pub const TENANT_RATE: u32 = 100;
pub const LIMITED_TENANTS: u64 = 3;
const TRANSFER_KEYS: u32 = 200;
const TRANSFER_TENANTS: u32 = 50;

pub fn transfer_ports() -> [ListenerPort; 2] {
    let rate = format!("{TENANT_RATE}/s").parse().expect("a valid rate");
    let by_tenant = ListenerPort::new(TENANT_QUEUE, TENANT_QUEUE).max_sessions_per_tenant(TENANT_SESSIONS);
    [
        ListenerPort::new(PORT_QUEUE, PORT_QUEUE).max_sessions(PORT_SESSIONS),
        by_tenant.rate_limit_per_tenant(rate),
    ]
}

/// The number of a transfer's tenant, if the transfer goes through the port that limits each.
pub fn limited_tenant(n: u64) -> Option<u64> {
    (n % 32 == 16 || n % 128 == 1).then_some(n % LIMITED_TENANTS)
}

/// One transfer in five has an exclusive key, and one in three a tenant. About one in 32 goes through each port. One in
/// four is a workflow. Some are several of these.
pub fn transfer_job(transfer: &Transfer) -> NewJob {
    let mut job =
        if transfer.is_workflow() { NewJob::new(SlowTransfer(*transfer)) } else { NewJob::new(transfer) };
    if transfer.n.is_multiple_of(5) {
        job = job.exclusive((transfer.from % TRANSFER_KEYS).to_string());
    }
    if transfer.n.is_multiple_of(3) {
        job = job.tenant((transfer.from % TRANSFER_TENANTS).to_string());
    }
    match limited_tenant(transfer.n) {
        Some(tenant) => job.queue(TENANT_QUEUE).tenant(tenant.to_string()),
        None if transfer.n.is_multiple_of(32) => job.queue(PORT_QUEUE),
        None => job,
    }
}
