//! What a workflow's function can ask for.

use std::convert::identity;
use std::fmt;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures_util::FutureExt;
use futures_util::future::join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use super::call::{Shared, Wait};
use super::history::Call;
use super::step::{Body, Step, encode};
use crate::engine::Context;
use crate::error::{Error, Result};
use crate::job::{Due, Job, JobId, JobResult, NewJob, TenantName, ValidJob, payload};
use crate::model::StepKind;
use crate::store::{DatabaseConnection, Via};

/// A workflow's way to do things durably. [`Handler::workflow`](crate::Handler::workflow) passes one to its function.
///
/// After a crash or a wait, the function runs again from the top, and each call here returns what it returned before.
/// So everything that can differ between two runs, such as I/O, the time or a random number, belongs in a step.
///
/// ```
/// use std::time::Duration;
/// use fusee::{JobError, JobResult, Workflow};
/// # #[derive(serde::Serialize, serde::Deserialize)]
/// # struct Order { cents: u64 }
/// # impl fusee::Job for Order { const TYPE: &str = "order"; }
/// # async fn charge(cents: u64, key: uuid::Uuid) -> JobResult<u64> { Ok(cents) }
/// # async fn refund(payment: u64, key: uuid::Uuid) -> JobResult { Ok(()) }
///
/// async fn order(order: Order, flow: Workflow) -> JobResult<u64> {
///     let payment = flow.step("charge", |context| charge(order.cents, context.idempotency_key())).await?;
///     flow.compensate(flow.step("refund", move |context| refund(payment, context.idempotency_key())));
///     match flow.signal_within("approval", Duration::from_secs(86_400)).await? {
///         Some(true) => Ok(payment),
///         _ => Err(JobError::give_up("the order was not approved")),
///     }
/// }
/// # let _ = fusee::Handler::workflow(order);
/// ```
///
/// A step is found again by its name and by how many of that name came before it. A name has at most 200 bytes.
#[derive(Clone)]
pub struct Workflow(pub(super) Arc<Shared>);

impl Workflow {
    /// The id of the workflow's job.
    pub fn id(&self) -> JobId {
        self.0.id
    }

    /// The workflow's tenant. Its children get it too, unless they name another.
    pub fn tenant(&self) -> Option<&TenantName> {
        self.0.tenant.as_ref()
    }

    /// A step that runs async code, which may borrow from the function. The code is called once for each attempt.
    pub fn step<'a, T, F>(&self, name: &str, mut code: impl FnMut(Context) -> F + Send + 'a) -> Step<'a, T>
    where
        T: Serialize + DeserializeOwned + 'a,
        F: Future<Output = JobResult<T>> + Send + 'a,
    {
        let body = Body::Async(Box::new(move |context| Box::pin(code(context).map(encode))));
        Step::new(&self.0, name, StepKind::Step, body)
    }

    /// A step that runs on a pool thread, where it may block. Nothing can end it, so a long one should watch its context.
    pub fn blocking_step<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        code: impl Fn(&Context) -> JobResult<T> + Send + Sync + 'static,
    ) -> Step<'static, T> {
        Step::new(
            &self.0,
            name,
            StepKind::Step,
            Body::Blocking(Arc::new(move |context| encode(code(context)))),
        )
    }

    /// A step that runs on a pool thread, inside the transaction that records it, so its writes take effect exactly once.
    pub fn transactional_step<C: DatabaseConnection, T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        code: impl Fn(&mut C, &Context) -> JobResult<T> + Send + Sync + 'static,
    ) -> Step<'static, T> {
        if let Err(error) = self.0.client.store().check_kind(C::KIND) {
            self.0.halt(format!("at the step {name:?}, {error}"));
        }
        let body = Body::Transactional(Arc::new(move |transaction, context| {
            encode(code(transaction.connection(), context))
        }));
        Step::new(&self.0, name, StepKind::Step, body)
    }

    /// Registers a step to run if the workflow fails or is cancelled. Compensations run one at a time, the last first.
    pub fn compensate<T: DeserializeOwned + Send + 'static>(&self, step: Step<'static, T>) {
        let compensation = step.into_compensation();
        self.0.compensations.lock().extend(compensation);
    }

    /// The time at which the workflow first came here, by its instance's clock.
    pub fn now(&self, name: &str) -> Step<'static, DateTime<Utc>> {
        self.step(name, |context| std::future::ready(Ok(context.now())))
    }

    /// A new UUID, which is the same in each replay.
    pub fn new_id(&self, name: &str) -> Step<'static, Uuid> {
        self.step(name, |_| std::future::ready(Ok(Uuid::now_v7())))
    }

    /// Waits this long by the database's clock. A restart does not move the end.
    pub fn sleep(&self, name: &str, duration: Duration) -> Wait<()> {
        self.wait(name, Call::new(StepKind::Sleep).until(Some(Due::After(duration))))
    }

    /// Waits until this time by the database's clock.
    pub fn sleep_until(&self, name: &str, time: DateTime<Utc>) -> Wait<()> {
        self.wait(name, Call::new(StepKind::Sleep).until(Some(Due::At(time))))
    }

    /// Waits for the next [signal](crate::Client::signal) of this name, which may have been sent already.
    pub fn signal<T: DeserializeOwned + Send + 'static>(&self, name: &str) -> Wait<T> {
        self.wait(name, Call::new(StepKind::Signal))
    }

    /// As [`Workflow::signal`], but it gives `None` if no signal is sent in time. A late one goes to the next wait.
    pub fn signal_within<T: DeserializeOwned + Send + 'static>(
        &self,
        name: &str,
        limit: Duration,
    ) -> Wait<Option<T>> {
        Wait::new(&self.0, name, Call::new(StepKind::Signal).until(Some(Due::After(limit))), Some, Some(None))
    }

    /// As [`Workflow::signal_within`], with the limit as a time.
    pub fn signal_until<T: DeserializeOwned + Send + 'static>(
        &self,
        name: &str,
        limit: DateTime<Utc>,
    ) -> Wait<Option<T>> {
        Wait::new(&self.0, name, Call::new(StepKind::Signal).until(Some(Due::At(limit))), Some, Some(None))
    }

    /// Enqueues a job or a child workflow once, and waits for its value. Any instance or program may run it.
    ///
    /// It is an error if the job dies or is cancelled, or if another has its unique key. The job is cancelled if this
    /// workflow ends, compensates or stops waiting for it.
    pub fn run<T: DeserializeOwned + Send + 'static>(&self, name: &str, job: impl Into<NewJob>) -> Wait<T> {
        let child = self.validate(job.into()).and_then(|mut child| {
            let links = child.links.get_or_insert_default();
            links.workflow = Some(self.id());
            match links.replaces {
                true => Err(Error::Invalid("a job that replaces another must be detached".to_owned())),
                false => Ok(child),
            }
        });
        self.wait(name, Call::new(StepKind::Job).of_child(child))
    }

    /// Enqueues a job once, and gives its id. The job goes its own way, whatever becomes of this workflow.
    pub fn detach(&self, name: &str, job: impl Into<NewJob>) -> Wait<JobId> {
        match self.validate(job.into()) {
            // The id may turn out to be another job's, which a shared commit could not report.
            Ok(mut job) if job.has_unique_key() => {
                // With the workflow's own key, it is a successor. The workflow would otherwise stand for it, and it would never run.
                job.links.iter_mut().for_each(|links| links.parent = Some(self.id()));
                let client = self.0.client.clone();
                let body = Body::Transactional(Arc::new(move |transaction, _| {
                    encode(Ok(client.enqueue_via(&mut Via::Caller(transaction), vec![job.clone()])?[0]))
                }));
                Wait(Box::pin(Step::new(&self.0, name, StepKind::DetachedJob, body)))
            }
            job => self.wait(name, Call::new(StepKind::DetachedJob).of_child(job)),
        }
    }

    /// Runs some branches at once, and gives their values in the order given, or the first of their errors.
    ///
    /// It waits for every branch even after one has failed, so that each can register its compensations.
    pub fn all<T, F, I>(&self, branches: I) -> impl Future<Output = JobResult<Vec<T>>> + use<T, F, I>
    where
        F: Future<Output = JobResult<T>>,
        I: IntoIterator<Item = F>,
    {
        join_all(branches).map(Result::from_iter)
    }

    /// Runs two branches at once, and gives the result of the one that ends first. The other is withdrawn.
    pub async fn race<T>(&self, first: impl Future<Output = T>, second: impl Future<Output = T>) -> T {
        tokio::select! {
            biased;
            result = first => result,
            result = second => result,
        }
    }

    /// Makes the workflow fail if it has not ended this long after it first came here. Running steps may still finish.
    pub fn deadline(&self, limit: Duration) {
        self.set_deadline(Due::After(limit));
    }

    /// As [`Workflow::deadline`], with the limit as a time.
    pub fn deadline_at(&self, limit: DateTime<Utc>) {
        self.set_deadline(Due::At(limit));
    }

    /// Whether a named change of the code applies to this workflow. It does not if the old code has passed this point.
    pub fn changed(&self, name: &str) -> bool {
        self.0.check_call(name).is_some_and(|()| self.0.history.lock().changed(name))
    }

    /// Starts the workflow again with this input and an empty history, so that a loop can go on without end. It keeps its
    /// id, its keys and its unread signals, and drops its compensations. This returns only if the input is refused.
    pub async fn start_afresh<J: Job, T>(&self, input: J) -> JobResult<T> {
        let input = payload::encode_value(&input)?;
        self.0.check_call("start_afresh").inspect(|()| self.0.history.lock().start_afresh(input));
        pending().await
    }

    pub(super) async fn halt<T>(&self, cause: String) -> T {
        self.0.halt(cause);
        pending().await
    }

    fn wait<T: DeserializeOwned + Send + 'static>(&self, name: &str, call: Call) -> Wait<T> {
        Wait::new(&self.0, name, call, identity, None)
    }

    fn set_deadline(&self, limit: Due) {
        if let Some(key) = self.0.next_key("deadline") {
            self.0.history.lock().claim(&key, Call::new(StepKind::Deadline).until(Some(limit)));
        }
    }

    fn validate(&self, job: NewJob) -> Result<ValidJob> {
        let mut job = job.into_valid()?;
        job.inherit(self.tenant());
        self.0.client.through_hooks(job)
    }
}

impl fmt::Debug for Workflow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workflow").field("id", &self.id()).finish_non_exhaustive()
    }
}
