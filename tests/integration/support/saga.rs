//! A workflow that uses every construct, for instances in any process, and a hook that stops it at a chosen commit.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use diesel::connection::SimpleConnection;
use fusee::{
    Context, CrashPoint, Handler, Hook, Job, JobError, JobId, JobResult, RetryPolicy, Step, Workflow,
};
use serde::{Deserialize, Serialize};

use super::connection::with_connection_type;
use super::script::{Stage, transactional};
use super::wait_until;

const MOMENT: Duration = Duration::from_millis(1);
/// How many transactional effects one saga has. They are numbered from ten times its own number.
pub const EFFECTS: u32 = 5;
pub const RESULT: &str = "true 1 2 3 5 None [6, 7] sleep 16 compensated, and then 9";

/// It needs two signals named `go`, with 5 and 9.
#[derive(Serialize, Deserialize)]
pub enum Saga {
    Start(u32),
    /// What it starts afresh with.
    Rest(u32, String),
    /// A child that fails and compensates.
    Doomed(u32),
}

impl Job for Saga {
    const TYPE: &str = "saga";
}

#[derive(Serialize, Deserialize)]
pub struct Double(pub u32);

impl Job for Double {
    const TYPE: &str = "double";
}

/// One run of a step's code.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepRun {
    pub instance: String,
    pub workflow: JobId,
    pub step: String,
}

pub fn double() -> Handler {
    Handler::blocking_with_result(|Double(n), _| Ok(2 * n))
}

impl Stage {
    pub fn saga(&self) -> Handler {
        let stage = self.clone();
        Handler::workflow(move |saga, flow| stage.clone().play_saga(saga, flow))
    }

    async fn play_saga(self, saga: Saga, flow: Workflow) -> JobResult<String> {
        let step = |name: &'static str, value: u32| {
            let stage = &self;
            flow.step(name, move |context| async move { stage.ran(name, &context).map(|()| value) })
        };
        let n = match saga {
            Saga::Start(n) => n,
            Saga::Rest(n, story) => {
                self.effect(&flow, "last effect", 10 * n + 4).await?;
                return Ok(format!("{story}, and then {}", flow.signal::<u32>("go").await?));
            }
            Saga::Doomed(n) => {
                self.effect(&flow, "do", 10 * n + 1).await?;
                flow.compensate(self.effect(&flow, "undo", 10 * n + 2));
                return Err(JobError::give_up("compensated"));
            }
        };
        flow.deadline(Duration::from_secs(3600));
        let is_new = flow.changed("new code");
        tokio::try_join!(flow.now("time"), flow.new_id("id"))?;
        let first = step("async", 1).await?;
        let stage = self.clone();
        let second =
            flow.blocking_step("blocking", move |context| stage.ran("blocking", context).map(|()| 2)).await?;
        self.effect(&flow, "first effect", 10 * n).await?;
        let flaky = |context: Context| {
            std::future::ready(self.ran("flaky", &context).and(if context.attempt() < 2 {
                Err("not yet".into())
            } else {
                Ok(3)
            }))
        };
        let third = flow.step("flaky", flaky).retry(RetryPolicy::fixed(2, MOMENT)).await?;
        flow.sleep("nap", MOMENT).await?;
        let go: u32 = flow.signal("go").await?;
        let late = flow.signal_within::<u32>("never", MOMENT).await?;
        let both = flow.all([step("left", 6), step("right", 7)]).await?;
        let signal = async { flow.signal::<()>("never").await.map(|()| "signal") };
        let winner = flow.race(signal, async { flow.sleep("limit", MOMENT).await.map(|()| "sleep") }).await?;
        let doubled: u32 = flow.run("job", Double(8)).await?;
        let error = flow.run::<String>("child", Saga::Doomed(n)).await.unwrap_err().to_string();
        flow.detach("detached", transactional(10 * n + 3, &[])).await?;
        let cause = error.rsplit(' ').next().unwrap_or_default();
        let story =
            format!("{is_new} {first} {second} {third} {go} {late:?} {both:?} {winner} {doubled} {cause}");
        flow.start_afresh(Saga::Rest(n, story)).await
    }

    /// A transactional step that writes this number to the `effects` table.
    pub fn effect(&self, flow: &Workflow, name: &'static str, n: u32) -> Step<'static, ()> {
        let stage = self.clone();
        with_connection_type!(self.url, C => flow.transactional_step(name, move |connection: &mut C, context| {
                    stage.ran(name, context)?;
        Ok(connection.batch_execute(&format!("INSERT INTO {}effects VALUES ({n})", stage.prefix))?)
                }))
    }

    fn ran(&self, step: &str, context: &Context) -> JobResult {
        self.journal.record_step(&StepRun {
            instance: self.instance.clone(),
            workflow: context.id(),
            step: step.to_owned(),
        });
        Ok(())
    }
}

/// Counts the moments before and after each commit of a workflow, and waits at the gate at one of them.
pub struct Stopper {
    pub stage: Stage,
    pub moments_left: AtomicU32,
}

impl Stopper {
    fn pass(&self) {
        if self.moments_left.fetch_sub(1, SeqCst) == 0 {
            self.stage.journal.record_stop(&self.stage.instance);
            wait_until("the gate", || self.stage.journal.is_gate_open(&self.stage.instance));
        }
    }
}

impl Hook for Stopper {
    /// The start of a run is the moment after the commit that claimed it, and so after the one that parked it.
    fn before(&self, context: &Context) {
        if context.job_type().as_str() == Saga::TYPE {
            self.pass();
        }
    }

    fn crashes_at(&self, _: &CrashPoint<'_>) -> bool {
        self.pass();
        false
    }
}
