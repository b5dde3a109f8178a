//! Jobs whose payload says what their handler does.

use std::time::Duration;

use chrono::Utc;
use fusee::{Context, Handler, Job, JobError, JobResult, NewJob, NewTimer, Ownership, Schedule};
use serde::{Deserialize, Serialize};

use super::connection::{AnyConnection, with_connection_type};
use super::journal::{Event, Journal, Mark};

const GATE_CHECK: Duration = Duration::from_millis(10);
const TYPES: [&str; 4] = ["blocking", "async", "transactional", "once"];

#[derive(Serialize, Deserialize)]
pub struct Script<const TYPE: usize> {
    n: u32,
    steps: Vec<Step>,
}

impl<const TYPE: usize> Job for Script<TYPE> {
    const TYPE: &str = TYPES[TYPE];
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Step {
    Sleep(u64),
    /// Waits until the gate is open, or the handler is told to stop.
    Gate,
    /// Waits until the gate is open, whatever the handler is told.
    StubbornGate,
    /// Fails this many attempts, with this message.
    Fail(u32, String),
    /// Snoozes on its first start.
    Snooze(u64),
    GiveUp,
    Panic,
    Abort,
    /// Enqueues a job of this number, in the handler's transaction if there is one.
    Child(u32),
    /// Enqueues a job of this number through the client.
    DetachedChild(u32),
    /// Enqueues a job of this number with this unique key, in the handler's transaction if there is one.
    UniqueChild(u32, String),
    Carry(String),
    /// Runs SQL in the handler's transaction, and ignores its errors.
    Careless(String),
    /// Keeps an async handler busy for ever, yielding only when tokio makes it.
    Spin,
    /// Writes the second of its scheduled time to the `effects` table.
    Stamp,
    /// Cancels its own timer, in its transaction.
    CancelItself,
}

/// A job that does nothing and leaves no trace.
#[derive(Serialize, Deserialize)]
pub struct Blank;

impl Job for Blank {
    const TYPE: &str = "blank";
}

pub type Maker = fn(u32, &[Step]) -> NewJob;
pub const EACH_KIND: [Maker; 3] = [blocking, asynchronous, transactional];

pub fn blocking(n: u32, steps: &[Step]) -> NewJob {
    Script::<0> { n, steps: steps.into() }.into()
}

pub fn asynchronous(n: u32, steps: &[Step]) -> NewJob {
    Script::<1> { n, steps: steps.into() }.into()
}

/// It writes its number to the `effects` table before its steps.
pub fn transactional(n: u32, steps: &[Step]) -> NewJob {
    Script::<2> { n, steps: steps.into() }.into()
}

pub fn at_most_once(n: u32, steps: &[Step]) -> NewJob {
    Script::<3> { n, steps: steps.into() }.into()
}

pub fn timer(job_type: &'static str, n: u32, steps: &[Step], schedule: Schedule) -> NewTimer {
    NewTimer::from_json(
        job_type,
        serde_json::to_string(&Script::<0> { n, steps: steps.into() }).unwrap(),
        schedule,
    )
}

/// Jobs with these numbers and the same steps.
pub fn many(make: Maker, numbers: std::ops::Range<u32>, steps: &[Step]) -> Vec<NewJob> {
    numbers.map(|n| make(n, steps)).collect()
}

/// One job for each kind of handler, numbered from 0.
pub fn one_of_each(steps: &[Step]) -> Vec<NewJob> {
    (0..).zip(EACH_KIND).map(|(n, make)| make(n, steps)).collect()
}

pub fn fail(attempts: u32) -> Step {
    Step::Fail(attempts, "boom".to_owned())
}

/// Where one instance's handlers play their scripts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stage {
    pub url: String,
    pub prefix: String,
    pub journal: Journal,
    pub instance: String,
}

struct Visit<'a>(&'a Journal, Event);

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.0.record(&Event { mark: Mark::Ended, at: Utc::now(), ..self.1.clone() });
    }
}

impl Stage {
    /// In the order of [`TYPES`], and then the saga's, and [`Blank`]'s last.
    pub fn handlers(&self) -> Vec<Handler> {
        let [first, second, third, fourth] = std::array::from_fn(|_| self.clone());
        vec![
            Handler::blocking(move |job: Script<0>, context| first.play(job, context, None)),
            Handler::asynchronous(move |job, context| second.clone().play_async(job, context)),
            with_connection_type!(self.url, C => Handler::transactional(move |job: Script<2>, connection: &mut C, context| {
                third.play(job, context, Some(connection))
            })),
            Handler::blocking(move |job: Script<3>, context| fourth.play(job, context, None)).at_most_once(),
            self.saga(),
            super::saga::double(),
            Handler::blocking(|Blank, _| Ok(())),
        ]
    }

    pub fn adoption_hook(self) -> impl Fn(&Ownership) -> JobResult + Send + Sync {
        move |ownership| {
            self.journal.record_adoption(ownership.session().as_str(), &self.instance);
            Ok(())
        }
    }

    fn play<const TYPE: usize>(
        &self,
        job: Script<TYPE>,
        context: &Context,
        mut connection: Option<&mut dyn AnyConnection>,
    ) -> JobResult {
        if let Some(connection) = &mut connection {
            connection.batch_execute(&format!("INSERT INTO {}effects VALUES ({})", self.prefix, job.n))?;
        }
        let _visit = self.visit(job.n, context);
        for step in &job.steps {
            match (step, &mut connection) {
                (Step::Sleep(millis), _) => context.sleep(Duration::from_millis(*millis))?,
                (Step::Gate, _) => self.await_gate(|| Ok(context.sleep(GATE_CHECK)?))?,
                (Step::StubbornGate, _) => self.await_gate(|| {
                    std::thread::sleep(GATE_CHECK);
                    Ok(())
                })?,
                (Step::Careless(sql), Some(connection)) => drop(connection.batch_execute(sql)),
                (Step::CancelItself, Some(connection)) => {
                    assert!(connection.within(context.client()).timers().cancel(context.id())?)
                }
                (Step::Stamp, Some(connection)) => {
                    let second = context.scheduled_at().timestamp();
                    connection
                        .batch_execute(&format!("INSERT INTO {}effects VALUES ({second})", self.prefix))?;
                }
                (Step::UniqueChild(n, key), connection) => {
                    let child = blocking(*n, &[Step::Gate]).unique(key.clone());
                    match connection {
                        Some(connection) => _ = connection.within(context.client()).enqueue(child)?,
                        None => _ = context.client().enqueue(child)?,
                    }
                }
                (Step::Child(n), Some(connection)) => {
                    drop(connection.enqueue(context.client(), vec![blocking(*n, &[])])?)
                }
                (Step::Child(n) | Step::DetachedChild(n), _) => {
                    _ = context.client().detached().enqueue(blocking(*n, &[]))?
                }
                _ => self.play_at_once(step, job.n, context)?,
            }
        }
        Ok(())
    }

    async fn play_async(self, job: Script<1>, context: Context) -> JobResult {
        let _visit = self.visit(job.n, &context);
        for step in &job.steps {
            match step {
                Step::Sleep(millis) => tokio::time::sleep(Duration::from_millis(*millis)).await,
                Step::Spin => loop {
                    tokio::task::coop::consume_budget().await;
                },
                Step::Gate | Step::StubbornGate => {
                    while !self.journal.is_gate_open(&self.instance) {
                        tokio::time::sleep(GATE_CHECK).await;
                    }
                }
                Step::Child(n) | Step::DetachedChild(n) => {
                    _ = context.client().enqueue_async(blocking(*n, &[])).await?
                }
                _ => self.play_at_once(step, job.n, &context)?,
            }
        }
        Ok(())
    }

    fn play_at_once(&self, step: &Step, n: u32, context: &Context) -> JobResult {
        match step {
            Step::Fail(attempts, message) if context.attempt() <= *attempts => Err(message.as_str().into()),
            Step::Snooze(millis) if self.journal.starts_of(n).len() == 1 => {
                Err(JobError::snooze(Duration::from_millis(*millis)))
            }
            Step::GiveUp => Err(JobError::give_up("hopeless")),
            // Unlike `panic!`, this leaves the test's output clean.
            Step::Panic => std::panic::resume_unwind(Box::new("kaboom")),
            Step::Abort => std::process::abort(),
            _ => Ok(()),
        }
    }

    fn await_gate(&self, pause: impl Fn() -> JobResult) -> JobResult {
        while !self.journal.is_gate_open(&self.instance) {
            pause()?;
        }
        Ok(())
    }

    fn visit(&self, n: u32, context: &Context) -> Visit<'_> {
        let (id, attempt, scheduled_at) = (context.id(), context.attempt(), context.scheduled_at());
        let event = Event {
            mark: Mark::Started,
            n,
            id,
            attempt,
            instance: self.instance.clone(),
            at: Utc::now(),
            scheduled_at,
            remaining: context.firing().and_then(|firing| firing.remaining),
            missed: context.firing().map_or(0, |firing| firing.missed),
        };
        self.journal.record(&event);
        Visit(&self.journal, event)
    }
}
