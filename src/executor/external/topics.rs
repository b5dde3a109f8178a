//! Finds and claims the jobs of the external types.
//!
//! Each type has lanes of its own, because workers ask for different types. One poll for each kind of job serves them all.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{TopicId, WorkerId};
use crate::error::Result;
use crate::executor::policy::lanes::{Plan, keep_highest};
use crate::executor::policy::{Lanes, PollSchedule, PoolKind, Ranking, SourceId, Target};
use crate::executor::state::ExecutorState;
use crate::job::{JobType, QueueName};
use crate::model::{ClaimRequest, ClaimedJob, JobKind, Lane, PollRequest};
use crate::time::DbTime;

/// How many priorities of one queue and type a poll reports.
const DEPTH: usize = 64;
/// The payloads that come with one claim add up to no more than this. A larger one is read by itself.
const INLINE_BYTES: usize = 16 << 20;
/// Workers have no pool here, so all lanes are filed under one.
const POOL: PoolKind = PoolKind::Threads;

pub(super) struct Topics {
    state: Arc<ExecutorState>,
    job_types: Arc<[JobType]>,
    topics: HashMap<TopicId, Topic>,
    pub schedule: PollSchedule,
    /// The database's clock at the last poll, and this machine's when its answer came.
    clocks: (DbTime, Instant),
    tenants_rewound_at: Instant,
    claims: u64,
}

struct Topic {
    /// By source: those of the async jobs, and those of the timer jobs.
    lanes: [Lanes; 2],
    /// The number of the last claim from each.
    last_turns: [u64; 2],
}

/// A job that has been locked for a worker.
pub(super) struct Locked {
    pub topic: TopicId,
    pub lane: Arc<Lane>,
    pub lock_time: Duration,
    pub job: ClaimedJob,
}

impl Topics {
    pub fn new(state: Arc<ExecutorState>) -> Self {
        let externals = || state.handlers.iter().enumerate().filter(|(_, handler)| handler.is_external);
        let topic = || {
            let ranking = Arc::new(Ranking::new(2));
            Topic {
                lanes: [0, 1].map(|source_id| Lanes::new(ranking.clone(), source_id)),
                last_turns: [0; 2],
            }
        };
        Self {
            job_types: externals().map(|(_, handler)| handler.job_type.clone()).collect(),
            topics: externals().map(|(index, _)| (TopicId(index), topic())).collect(),
            schedule: PollSchedule::new(
                state.sources.iter().map(|it| it.config.wait_time).min().unwrap_or_default(),
            ),
            clocks: (DbTime::default(), Instant::now()),
            tenants_rewound_at: Instant::now(),
            claims: 0,
            state,
        }
    }

    /// The database's clock, as near as it is known.
    pub fn now(&self) -> DbTime {
        self.state.config.clock.going_on_from(self.clocks)
    }

    fn due_by(&self, source_id: SourceId) -> DbTime {
        if self.state.sources[source_id].kind == JobKind::Async { DbTime(i64::MAX) } else { self.now() }
    }

    pub fn poll(&mut self) -> Result<()> {
        let (state, began) = (self.state.clone(), Instant::now());
        let rewinds_tenants = began >= self.tenants_rewound_at + state.config.async_jobs.wait_time;
        for (source_id, source) in state.sources.iter().enumerate() {
            let held: usize = self.topics.values().map(|topic| topic.lanes[source_id].held()).sum();
            let request = PollRequest {
                kind: source.kind,
                job_types: self.job_types.clone(),
                take_expired: true,
                depth: DEPTH + 2 * held,
                horizon: 2 * source.config.wait_time,
            };
            let (depth, poll) = (request.depth, state.store.poll(request)?);
            self.clocks = (poll.now, Instant::now());
            let mut heads = HashMap::<_, Vec<_>>::new();
            for (lane, head) in poll.heads.into_iter().filter(|(lane, _)| source.serves(&lane.queue)) {
                let handler = state.handler_of(&lane).expect("only handled types were polled");
                let target = Target { handler, pool: POOL, batch_size: 1 };
                heads.entry(TopicId(handler)).or_default().push((lane, head, target));
            }
            let due_by = self.due_by(source_id);
            for (id, topic) in &mut self.topics {
                let (lanes, mut heads) = (&mut topic.lanes[source_id], heads.remove(id).unwrap_or_default());
                keep_highest(&mut heads, depth, poll.now);
                lanes.rewind(heads, due_by);
                rewinds_tenants.then(|| lanes.rewind_tenants());
            }
        }
        if rewinds_tenants {
            self.tenants_rewound_at = began;
        }
        self.schedule.polled(began, self.clocks.1);
        Ok(())
    }

    /// Brings the lanes up to the present, and returns when that is next needed.
    pub fn catch_up(&mut self, freed: &[QueueName]) -> Option<Instant> {
        let (now, due_by) = (Instant::now(), [0, 1].map(|source_id| self.due_by(source_id)));
        let mut times = Vec::new();
        for topic in self.topics.values_mut() {
            for (lanes, due_by) in topic.lanes.iter_mut().zip(due_by) {
                times.extend(lanes.end_rests(now, freed.iter().cloned()));
                lanes.catch_up(due_by);
                times.extend(lanes.next_due_after(due_by).map(|due| now + due.since(due_by)));
            }
            topic.exchange_ranks();
        }
        times.into_iter().min()
    }

    pub fn has_work(&self, topic: TopicId) -> bool {
        self.topics[&topic].lanes.iter().any(|lanes| !lanes.pools_with_work().is_empty())
    }

    /// Makes one claim from these topics. `None` if they have no job that is known to be free.
    pub fn claim(
        &mut self,
        worker: WorkerId,
        wanted: &[(TopicId, Duration)],
        most: usize,
    ) -> Result<Option<Vec<Locked>>> {
        let Some((id, lock_time, source_id, mut plan)) = self.plan(wanted, most) else { return Ok(None) };
        let state = &self.state;
        if plan.slices[0].lane.has_tenants {
            plan.most = plan.most.min(plan.rotation.largest_claim());
        }
        // A worker has chosen when its lock ends. But a port revokes instances' locks too, which a stall may have expired.
        let takes_expired = !plan.slices[0].lane.has_port || state.liveness.may_take_expired();
        state.before_claim(&plan.slices[0].lane);
        let mut claim = state.store.as_owner(worker.0).claim(ClaimRequest {
            kind: state.sources[source_id].kind,
            slices: plan.slices.clone(),
            rotation: std::mem::take(&mut plan.rotation),
            most: plan.most,
            per_query: plan.most,
            lock_time,
            expired_by: if takes_expired { self.clocks.0 } else { DbTime::default() },
            spare_own: false,
            inline_bytes: INLINE_BYTES / plan.most,
        })?;
        self.claims += 1;
        let topic = self.topics.get_mut(&id).expect("it was planned");
        topic.last_turns[source_id] = self.claims;
        if let Some(needs_poll) = topic.lanes[source_id].take_in(&mut plan, &mut claim) {
            self.schedule.claimed(claim.jobs.len(), needs_poll);
        }
        topic.exchange_ranks();
        let locked =
            |job: ClaimedJob| Locked { topic: id, lane: plan.slices[job.slice].lane.clone(), lock_time, job };
        Ok(Some(claim.jobs.into_iter().map(locked).collect()))
    }

    /// The topics take turns, except that within one queue the higher priority goes first.
    fn plan(
        &self,
        wanted: &[(TopicId, Duration)],
        most: usize,
    ) -> Option<(TopicId, Duration, SourceId, Plan)> {
        let mut plans = Vec::new();
        for &(id, lock_time) in wanted {
            for (source_id, lanes) in self.topics[&id].lanes.iter().enumerate() {
                let plan = lanes.plan(POOL, most, self.state.store.lanes_per_claim());
                plans.extend((!plan.slices.is_empty()).then_some((id, lock_time, source_id, plan)));
            }
        }
        plans.sort_by_key(|(id, _, source_id, _)| self.topics[id].last_turns[*source_id]);
        let queue = plans.first()?.3.slices[0].lane.queue.clone();
        let in_queue = plans.into_iter().filter(|(.., plan)| plan.slices[0].lane.queue == queue);
        in_queue.min_by_key(|(.., plan)| std::cmp::Reverse(plan.slices[0].lane.priority))
    }
}

impl Topic {
    /// The first source is told again, of what the second has posted.
    fn exchange_ranks(&mut self) {
        [0, 1, 0].into_iter().for_each(|source_id| _ = self.lanes[source_id].exchange());
    }
}
