//! The outcomes and checkpoints that are on their way from the workers to the completion thread.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use crate::error::Result;
use crate::executor::policy::PoolKind;
use crate::executor::state::{ExecutorState, Lease};
use crate::job::JobId;
use crate::model::Write;

type Flush = fn(&Arc<ExecutorState>) -> Result<()>;

pub(crate) struct Outbox {
    sender: Sender<Report>,
    pub receiver: Receiver<Report>,
    /// The jobs whose outcomes were given up at shutdown. Their leases are settled, so only this list can tell the
    /// shutdown's report that they will run again.
    pub abandoned: Mutex<Vec<JobId>>,
    /// Set by the test kit, which has no completion thread. It saves the waiting outcomes on the calling thread.
    pub flush: OnceLock<Flush>,
}

pub(crate) struct Report {
    pub lease: Arc<Lease>,
    pub write: Write,
    /// Set if the lock goes on after the write. It is told whether that was made.
    pub waiter: Option<Box<dyn FnOnce(bool) + Send>>,
    /// The pool that ran the handler, and for how long.
    pub run: Option<(PoolKind, Duration)>,
}

impl Default for Outbox {
    fn default() -> Self {
        let (sender, receiver) = crossbeam_channel::unbounded();
        Self { sender, receiver, abandoned: Mutex::default(), flush: OnceLock::new() }
    }
}

impl Outbox {
    pub fn post(&self, lease: &Arc<Lease>, write: Write, run: Option<(PoolKind, Duration)>) {
        let _ = self.sender.send(Report { lease: lease.clone(), write, waiter: None, run });
    }
}

impl ExecutorState {
    /// Records that a job starts, and waits for the commit. It returns false if the start will never be recorded.
    pub fn record_start(self: &Arc<Self>, lease: &Arc<Lease>, crashes: u32) -> bool {
        let (waiter, answer) = crossbeam_channel::bounded(1);
        self.write_and_tell(lease, Write::Start { crashes }, move |is_written| _ = waiter.send(is_written));
        answer.recv().unwrap_or(false)
    }

    /// Has a write that keeps the lock made in the next group, and says whether it was. It waits for any transaction that
    /// holds the job's row.
    pub fn write_async(
        self: &Arc<Self>,
        lease: &Arc<Lease>,
        write: Write,
    ) -> impl Future<Output = bool> + Send + use<> {
        let (waiter, answer) = tokio::sync::oneshot::channel();
        self.write_and_tell(lease, write, move |is_written| _ = waiter.send(is_written));
        async { answer.await.unwrap_or(false) }
    }

    /// Whether the lock is still held once the transaction that has the job's row, if any, has ended.
    pub fn is_still_held(self: &Arc<Self>, lease: &Arc<Lease>) -> impl Future<Output = bool> + Send + use<> {
        self.write_async(lease, Write::Renew(self.sources[lease.source_id].config.lock_time))
    }

    fn write_and_tell(
        self: &Arc<Self>,
        lease: &Arc<Lease>,
        write: Write,
        tell: impl FnOnce(bool) + Send + 'static,
    ) {
        let report = Report { lease: lease.clone(), write, waiter: Some(Box::new(tell)), run: None };
        let _ = self.outbox.sender.send(report);
        let _ = self.outbox.flush.get().map(|flush| flush(self));
    }
}
