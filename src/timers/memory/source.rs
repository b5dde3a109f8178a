//! Lets the executor poll and claim the timers in memory, as if they were a table.

use std::time::Duration;

use slotmap::{DefaultKey as Key, Key as _, KeyData};

use super::{MemoryTimers, TAKEN};
use crate::executor::InMemory;
use crate::job::{Placement, QueueName};
use crate::model::{
    Claim, ClaimRequest, ClaimedJob, Lane, LaneHeads, LockToken, PollRequest, Position, Write,
};

const OWNERSHIP_RETRY: Duration = Duration::from_secs(1);

impl InMemory for MemoryTimers {
    fn poll(&self, _: &PollRequest) -> LaneHeads {
        let mut table = self.table.lock();
        let heads = self.job_types.iter().enumerate().filter_map(|(heap, job_type)| {
            let lane = Lane::new(QueueName::default(), job_type.clone(), 0);
            Some((lane, Position { due_at: table.first(heap)?.0, seq: 0 }))
        });
        LaneHeads { heads: heads.collect(), now: self.now() }
    }

    fn claim(&self, request: &ClaimRequest) -> Claim {
        let (mut table, now, mut jobs) = (self.table.lock(), self.now(), Vec::new());
        for (index, slice) in request.slices.iter().enumerate() {
            let Ok(heap) = self.heap_of(&slice.lane.job_type) else { continue };
            for _ in 0..slice.limit.min(request.most - jobs.len()) {
                let Some((due_at, key)) = table.first(heap).filter(|&(due, _)| due <= now) else { break };
                let timer = &mut table.timers[key];
                timer.due = TAKEN;
                let id = timer.replica.as_ref().map_or_else(|| self.local_id(key), |replica| replica.id);
                jobs.push(ClaimedJob {
                    slice: index,
                    token: LockToken {
                        address: key.data().as_ffi().cast_signed(),
                        ..LockToken::new(id, 0, timer.series.edition().into())
                    },
                    due_at,
                    attempts: timer.attempts,
                    crashes: 0,
                    retry: None,
                    // The payload is fetched just before the start, so that a timer which is cancelled or moved while it
                    // is queued does not fire.
                    payload: None,
                    series: Some(Box::new(Ok(timer.series.clone()))),
                    flags: Default::default(),
                    is_keyed: false,
                    tenant: None,
                    metadata: timer.metadata.as_deref().map(str::to_owned),
                });
            }
        }
        Claim { jobs, ..Claim::default() }
    }

    fn payload(&self, token: LockToken) -> Option<String> {
        let key = key_in(token);
        let (payload, epoch) = {
            let table = self.table.lock();
            let timer =
                table.timers.get(key).filter(|timer| i64::from(timer.series.edition()) == token.version)?;
            (timer.payload.to_string(), timer.replica.as_ref().map(|replica| replica.epoch))
        };
        match epoch.map_or(Ok(true), |epoch| self.store.owns_replica(token.id, epoch)) {
            Ok(true) => return Some(payload),
            Ok(false) => drop(self.table.lock().remove(key)),
            // Ownership cannot be checked without the database. The timer is postponed, because waiting here would keep
            // the thread from the other timers.
            Err(_) => {
                let mut table = self.table.lock();
                table.timers.get(key)?;
                self.set_due(&mut table, key, self.now() + OWNERSHIP_RETRY);
            }
        }
        None
    }

    fn write(&self, token: LockToken, write: Write) {
        let (mut table, key) = (self.table.lock(), key_in(token));
        let Some(timer) = table.timers.get_mut(key).filter(|timer| timer.due == TAKEN) else { return };
        let (mut placement, mut is_replica) = (timer.series.placement(), false);
        if let Write::End(outcome, Some(plan)) = write
            && !outcome.is_release()
        {
            placement = outcome.conclude(&mut timer.series, &plan, timer.attempts, self.now());
            let is_retried = matches!(placement, Placement::Retry(_));
            timer.attempts = if is_retried { outcome.attempts_after(timer.attempts) } else { 0 };
            is_replica = self.note_progress(timer, placement == Placement::Over);
        }
        match placement {
            Placement::Due(due) => self.set_due(&mut table, key, due),
            Placement::Retry(delay) => self.set_due(&mut table, key, self.now() + delay),
            _ => drop(table.remove(key)),
        }
        drop(table);
        // The timer was taken during the last poll, so acquisition must be woken to learn its new due time.
        self.signal.new_jobs();
        if is_replica {
            // The replication thread tries again, and reports, if this fails.
            let _ = self.save_progress();
        }
    }
}

fn key_in(token: LockToken) -> Key {
    KeyData::from_ffi(token.address.cast_unsigned()).into()
}
