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
const TRANSFER_KEYS: u32 = 200;

pub fn transfer_port() -> ListenerPort {
    ListenerPort::new(PORT_QUEUE, PORT_QUEUE).max_sessions(PORT_SESSIONS)
}

/// One transfer in five has an exclusive key, and one in 32 goes through the port. One in four is a workflow. Some are
/// several of these.
pub fn transfer_job(transfer: &Transfer) -> NewJob {
    let mut job =
        if transfer.is_workflow() { NewJob::new(SlowTransfer(*transfer)) } else { NewJob::new(transfer) };
    if transfer.n.is_multiple_of(5) {
        job = job.exclusive((transfer.from % TRANSFER_KEYS).to_string());
    }
    if transfer.n.is_multiple_of(32) { job.queue(PORT_QUEUE) } else { job }
}
