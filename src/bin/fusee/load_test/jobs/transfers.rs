//! The jobs and workflows of the chaos workload. Each records its effects in the bank's tables, in the engine's commits.

use std::time::Duration;

use chrono::{DateTime, Utc};
use fusee::{
    BatchJob, Context, DatabaseConnection, Error, Handler, Job, JobError, JobId, JobResult, JobState,
    ListenerPort, NewJob, RetryPolicy, Signal, Workflow,
};
use serde::{Deserialize, Serialize};

use super::shape::{BATCH_WAIT, RUNS, Span, nanos};

pub const ACCOUNTS: u32 = 10_000;
/// The queue of the transfers that go through a port.
pub const PORT_QUEUE: &str = "throttled";
pub const PORT_SESSIONS: u32 = 8;
/// The queue whose port gives each tenant this many sessions, and this many jobs a second.
pub const TENANT_QUEUE: &str = "shared";
pub const TENANT_SESSIONS: u32 = 2;
pub const TENANT_RATE: u32 = 100;
pub const LIMITED_TENANTS: u64 = 3;
/// The job type that HTTP workers run. They give its variables back as its result.
pub const EXTERNAL_TYPE: &str = "outside-quote";
/// The error of a workflow that fails as planned.
pub const REJECTED: &str = "the transfer was rejected";
/// The queue of the receipts, which a batch handler records.
pub const RECEIPT_QUEUE: &str = "receipts";
/// The effects from this number up are receipts. Each transfer has a block of `MOST_RECEIPTS` numbers.
pub const FIRST_RECEIPT: u64 = 1 << 50;
pub const MOST_RECEIPTS: u64 = 256;
/// The effects from this number up are a timer's firings, each with its scheduled time in milliseconds added.
pub const FIRST_TICK: u64 = 1 << 60;

/// Transfers go through the ports in a burst after each this many. A steady share would either never reach the limits,
/// or let those set the pace of the whole test.
const BURST_PERIOD: u64 = 2048;
const KEYS: u32 = 1000;
const TENANTS: u32 = 50;
const PLAIN_STEPS: u64 = 16;
const CHILDREN: u64 = 4;
/// One attempt in this many fails after its writes, to test that they are rolled back.
const FAILURE_ODDS: u32 = 100;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Transfer {
    pub n: u64,
    pub from: u32,
    pub to: u32,
    pub amount: u64,
    /// When it is due, if it is a timer.
    due: Option<DateTime<Utc>>,
}

/// What a transfer can do to the bank. An effect's number is its transfer's times `Part::COUNT`, plus its part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Debit,
    Credit,
    Refund,
    Reversal,
    /// A timer fired early, or a workflow's steps gave a wrong amount.
    Fault,
}

/// A timer's firing.
#[derive(Serialize, Deserialize)]
pub struct Tick;

/// The number of its effect.
#[derive(Serialize, Deserialize)]
struct Receipt(u64);

#[derive(Serialize, Deserialize)]
struct SlowTransfer(Transfer);

#[derive(Serialize, Deserialize)]
struct Quote {
    amount: u64,
}

/// Sends a workflow the signal that it waits for.
#[derive(Serialize, Deserialize)]
struct Decision {
    workflow: JobId,
    is_approved: bool,
}

impl Job for Transfer {
    const TYPE: &str = "transfer";
}

impl Job for Tick {
    const TYPE: &str = "tick";
}

impl Job for Receipt {
    const TYPE: &str = "receipt";
}

impl Job for SlowTransfer {
    const TYPE: &str = "slow-transfer";
}

impl Job for Quote {
    const TYPE: &str = "quote";
}

impl Job for Decision {
    const TYPE: &str = "decision";
}

impl Part {
    pub const ALL: [Self; 5] = [Self::Debit, Self::Credit, Self::Refund, Self::Reversal, Self::Fault];
    pub const COUNT: u64 = Self::ALL.len() as u64;
}

impl Transfer {
    /// Derives a transfer from its number and the seed, so that the audit relies on no data that the engine has handled.
    pub fn new(n: u64, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed.rotate_left(32) ^ n);
        let (from, to) = (random.u32(..ACCOUNTS), random.u32(..ACCOUNTS));
        Self { n, from, to, amount: random.u64(1..1000), due: None }
    }

    pub fn is_workflow(&self) -> bool {
        self.n % 4 == 1
    }

    pub fn is_rejected(&self) -> bool {
        self.n % 44 == 1
    }

    /// Whether its producer tries to cancel it.
    pub fn is_cancelled(&self) -> bool {
        self.n.is_multiple_of(101)
    }

    /// How many jobs and steps it runs if it succeeds. A workflow has a decision, two transactional steps and a sleep.
    pub fn size(&self) -> u64 {
        if self.is_workflow() { 5 + PLAIN_STEPS + CHILDREN } else { 1 }
    }

    /// The account that a part changes, and by how much. Only some transfers change any, because all others then wait for
    /// those rows when an instance is frozen.
    pub fn posting(&self, part: Part) -> Option<(u32, i64)> {
        let amount = self.amount.cast_signed();
        match part {
            _ if !self.n.is_multiple_of(13) => None,
            Part::Debit => Some((self.from, -amount)),
            Part::Refund => Some((self.from, amount)),
            Part::Credit => Some((self.to, amount)),
            Part::Reversal => Some((self.to, -amount)),
            Part::Fault => None,
        }
    }

    /// One transfer in seven is a timer, one in five has an exclusive key, and one in three a tenant. Some are several of these.
    pub fn job(mut self) -> NewJob {
        self.due = self.n.is_multiple_of(7).then(|| Utc::now() + Duration::from_millis(self.amount));
        let mut job = if self.is_workflow() { NewJob::new(SlowTransfer(self)) } else { NewJob::new(self) };
        if let Some(due) = self.due {
            job = job.at(due);
        }
        if self.n.is_multiple_of(5) {
            job = job.exclusive((self.from % KEYS).to_string());
        }
        if self.n.is_multiple_of(3) {
            job = job.tenant((self.from % TENANTS).to_string());
        }
        match limited_tenant(self.n) {
            Some(tenant) => job.queue(TENANT_QUEUE).tenant(tenant.to_string()),
            None if (1000..1048).contains(&(self.n % BURST_PERIOD)) => job.queue(PORT_QUEUE),
            None => job,
        }
    }

    /// The job that approves or rejects it, if it is a workflow. That comes before, while or after the workflow waits.
    pub fn decision(&self, workflow: JobId) -> Option<NewJob> {
        let decision = Decision { workflow, is_approved: !self.is_rejected() };
        self.is_workflow().then(|| NewJob::new(decision).after(Duration::from_millis(self.amount / 2)))
    }

    /// The effects of its receipts. They do not depend on how it ends.
    pub fn receipts(&self, count: u8) -> impl Iterator<Item = u64> + use<> {
        (FIRST_RECEIPT + self.n * MOST_RECEIPTS..).take(count.into())
    }

    fn is_early(&self) -> bool {
        // The database keeps microseconds.
        self.due.is_some_and(|due| Utc::now() + Duration::from_micros(1) < due)
    }
}

pub fn receipt_job(effect: u64) -> NewJob {
    NewJob::new(Receipt(effect)).queue(RECEIPT_QUEUE)
}

pub fn ports() -> [ListenerPort; 2] {
    let rate = format!("{TENANT_RATE}/s").parse().expect("a valid rate");
    let by_tenant = ListenerPort::new(TENANT_QUEUE, TENANT_QUEUE).max_sessions_per_tenant(TENANT_SESSIONS);
    [
        ListenerPort::new(PORT_QUEUE, PORT_QUEUE).max_sessions(PORT_SESSIONS),
        by_tenant.rate_limit_per_tenant(rate),
    ]
}

/// The number of a transfer's tenant, if the transfer goes through the port that limits each.
pub fn limited_tenant(n: u64) -> Option<u64> {
    (n % BURST_PERIOD < 24).then_some(n % LIMITED_TENANTS)
}

pub fn handlers<C: DatabaseConnection>(prefix: &str, shares_commits: bool) -> Vec<Handler> {
    let [prefix, flow_prefix, tick_prefix, receipt_prefix] = [prefix; 4].map(String::from);
    let sharing = [
        Handler::transactional(move |transfer: Transfer, connection: &mut C, _| {
            let start = limited_tenant(transfer.n).map(|_| nanos());
            RUNS.lock().spans.extend(start.map(|start| Span { n: transfer.n, start, end: start }));
            let credit = if transfer.is_early() { Part::Fault } else { Part::Credit };
            book(connection, &prefix, &transfer, &[Part::Debit, credit])
        }),
        Handler::workflow(move |SlowTransfer(transfer), flow| {
            transfer_slowly::<C>(transfer, flow, flow_prefix.clone())
        }),
        Handler::transactional(decide::<C>),
    ];
    let others = [
        Handler::blocking_with_result(|quote: Quote, _| Ok(quote)),
        Handler::transactional(move |Tick, connection: &mut C, context| {
            let tick = FIRST_TICK + context.scheduled_at().timestamp_millis().cast_unsigned();
            record(connection, &tick_prefix, [tick].into_iter())
        }),
        Handler::transactional_batch(
            1000,
            BATCH_WAIT,
            move |jobs: Vec<BatchJob<Receipt>>, connection: &mut C| {
                record(connection, &receipt_prefix, jobs.iter().map(|job| job.payload.0))
            },
        ),
    ];
    let sharing = sharing.map(|handler| if shares_commits { handler.share_commits() } else { handler });
    let retried = |handler: Handler| handler.retry(RetryPolicy::forever(Duration::from_millis(50)));
    sharing.into_iter().chain(others).map(retried).collect()
}

fn decide<C: DatabaseConnection>(decision: Decision, connection: &mut C, context: &Context) -> JobResult {
    let signal = Signal::new("approval", decision.is_approved);
    match context.client().within(connection).signal(decision.workflow, signal) {
        // The workflow has been cancelled. A dead one will be revived, and is tried again.
        Err(Error::NotFound(_) | Error::WrongState { state: JobState::Cancelled, .. }) => Ok(()),
        result => Ok(result.map(drop)?),
    }
}

/// Debits, sleeps, works the amount out again through steps and children, awaits its approval, and credits.
async fn transfer_slowly<C: DatabaseConnection>(
    transfer: Transfer,
    flow: Workflow,
    prefix: String,
) -> JobResult {
    let booking = |name, part: Part| {
        let prefix = prefix.clone();
        flow.transactional_step(name, move |connection: &mut C, _| {
            book(connection, &prefix, &transfer, &[if transfer.is_early() { Part::Fault } else { part }])
        })
    };
    booking("debit", Part::Debit).await?;
    flow.compensate(booking("refund", Part::Refund));
    flow.sleep("pause", Duration::from_millis(transfer.n % 50)).await?;
    let mut amount = transfer.amount;
    for _ in 0..PLAIN_STEPS {
        amount = flow.step("add", move |_| async move { Ok(amount + 1) }).await?;
    }
    let quotes =
        flow.all((0..CHILDREN).map(|child| quote(&flow, amount, child == 0 && transfer.n.is_multiple_of(3))));
    let (quotes, is_approved): (_, bool) = tokio::try_join!(quotes, flow.signal("approval"))?;
    if !is_approved {
        return Err(JobError::give_up(REJECTED));
    }
    let is_right = quotes == [transfer.amount + PLAIN_STEPS; CHILDREN as usize];
    booking("credit", if is_right { Part::Credit } else { Part::Fault }).await?;
    flow.compensate(booking("reverse", Part::Reversal));
    Ok(())
}

/// Has a child repeat an amount. Faults can make a dead letter of one, and another is then asked.
async fn quote(flow: &Workflow, amount: u64, is_external: bool) -> JobResult<u64> {
    let job_type = if is_external { EXTERNAL_TYPE } else { Quote::TYPE };
    let ask = || flow.run::<Quote>("quote", NewJob::from_json(job_type, format!(r#"{{"amount":{amount}}}"#)));
    for _ in 0..10 {
        if let Ok(quote) = ask().await {
            return Ok(quote.amount);
        }
    }
    Ok(ask().await?.amount)
}

/// Records some parts of a transfer, and changes their balances.
fn book(
    connection: &mut impl DatabaseConnection,
    prefix: &str,
    transfer: &Transfer,
    parts: &[Part],
) -> JobResult {
    let mut postings = Vec::from_iter(parts.iter().filter_map(|&part| transfer.posting(part)));
    // Update the accounts in the order of their ids, so that two transfers cannot deadlock.
    postings.sort_unstable();
    for (id, change) in postings {
        connection.batch_execute(&format!(
            "UPDATE {prefix}accounts SET balance = balance + {change} WHERE id = {id}"
        ))?;
    }
    record(connection, prefix, parts.iter().map(|&part| transfer.n * Part::COUNT + part as u64))?;
    if fastrand::u32(..FAILURE_ODDS) == 0 { Err("a planned failure".into()) } else { Ok(()) }
}

pub fn record(
    connection: &mut impl DatabaseConnection,
    prefix: &str,
    effects: impl Iterator<Item = u64>,
) -> JobResult {
    let rows = Vec::from_iter(effects.map(|effect| format!("({effect})"))).join(",");
    Ok(connection.batch_execute(&format!("INSERT INTO {prefix}effects (n) VALUES {rows}"))?)
}
